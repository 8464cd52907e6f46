"""Writes quantized weights as each backend takes them, and makes them with `--quantize`."""
