"""Mixtures of experts, whose own code loops over the experts that happened to be chosen."""
