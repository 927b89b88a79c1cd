"""Log-probabilities and attention. Each has a torch reference here, and may have faster versions below."""
