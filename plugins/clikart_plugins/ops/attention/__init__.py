"""Causal attention over a KV cache: its parameters, PyTorch reference and CUDA kernels."""
