"""Files to prompts and scored groups."""
