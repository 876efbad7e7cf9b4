"""NumPy, and kernels compiled by Numba."""
