"""Load a model, change it in the few ways that patches.py lists, and turn episodes into its inputs."""
