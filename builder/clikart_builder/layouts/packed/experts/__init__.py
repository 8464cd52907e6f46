"""Finds the products whose weights a router chooses, and makes them the experts op."""
