"""Finds a model, and exports a checkpoint to ONNX."""
