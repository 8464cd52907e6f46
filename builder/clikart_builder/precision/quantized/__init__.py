"""Writes quantized weights as each backend takes them."""
