"""Built-in rewards, users' reward functions, and reward models."""
