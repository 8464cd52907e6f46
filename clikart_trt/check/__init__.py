"""Compares a loaded bundle with its source's answers: for `verify`, and at its first load."""
