"""Text to tokens and back: the tokenizer, its template, and environments."""
