"""Runs plans on full TensorRT or TensorRT-RTX."""
