"""The optional parts, of which none imports another. common/__init__.py says when each is needed."""
