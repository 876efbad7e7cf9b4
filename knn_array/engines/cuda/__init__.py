"""Triton kernels, launched through CuPy."""
