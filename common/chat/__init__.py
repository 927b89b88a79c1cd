"""Tokenization, chat templates, tools and environments."""
