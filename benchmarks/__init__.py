"""Races against other libraries. docs/benchmarks.md gives the commands and the results."""
