"""Products and sums of 8- and 16-bit codes, on a CPU."""
