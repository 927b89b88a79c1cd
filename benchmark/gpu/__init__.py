"""Check plainrl on this machine's GPUs, or rehearse that on a CPU: `python -m benchmark.gpu`."""
