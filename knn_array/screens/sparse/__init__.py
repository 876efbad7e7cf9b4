"""Products with, or gaps from, the stored entries of sparse rows."""
