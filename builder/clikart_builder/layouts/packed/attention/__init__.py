"""Finds each layer's attention, measures it and puts the op in its place."""
