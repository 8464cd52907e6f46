"""The ops that run beside the dense layers: their definitions, kernels and TensorRT plugin."""
