"""Picks tokens from logits: the settings, the CPU reference and the CUDA kernels."""
