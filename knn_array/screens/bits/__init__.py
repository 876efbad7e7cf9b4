"""Counts of shared bits."""
