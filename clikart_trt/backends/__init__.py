"""What runs a bundle's program: TensorRT, TensorRT-RTX or onnxruntime."""
