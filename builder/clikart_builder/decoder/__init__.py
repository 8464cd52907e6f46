"""Loads an ONNX decoder, lowers its fused operators, finds its inputs' roles, and runs it."""
