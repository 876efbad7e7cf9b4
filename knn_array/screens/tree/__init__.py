"""A k-d tree, on a CPU."""
