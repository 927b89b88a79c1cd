"""Load data files as prompts or as groups of scored completions."""
