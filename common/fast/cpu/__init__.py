"""Kernels for x86 CPUs in float32, which gcc builds at start-up."""
