"""Turns a decoder into the graph of a cache layout."""
