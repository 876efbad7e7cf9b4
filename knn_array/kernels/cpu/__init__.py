"""Numba kernels. Loops are Numba; their innermost steps are traced into LLVM vectors."""
