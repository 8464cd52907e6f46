"""Reads quantized checkpoints, as their makers publish them, into `Quantized` weights."""
