"""One matrix product, in any Array API library."""
