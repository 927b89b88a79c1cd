"""The mechanics under the four scripts: speed, memory and file formats, and no algorithm."""
