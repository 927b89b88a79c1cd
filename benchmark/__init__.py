"""Speed, memory and learning benchmarks. Run them from the repository root with `python -m`."""
