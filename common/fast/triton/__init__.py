"""Kernels for CUDA. Import them only when needed, since a CPU build of torch has no Triton."""
