"""Seeded draws, the KV cache and the decoders."""
