"""Seeded draws, and decoding with the model's own KV cache."""
