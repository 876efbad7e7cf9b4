"""Triton's kernels, on a GPU."""
