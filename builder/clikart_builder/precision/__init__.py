"""Measures a graph's ranges, and runs its products in fewer bits."""
