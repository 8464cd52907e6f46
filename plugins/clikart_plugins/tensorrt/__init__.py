"""Any op as a TensorRT plugin."""
