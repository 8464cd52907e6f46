"""Edits, traces, runs, reads and writes ONNX graphs. It knows nothing of decoders' layouts."""
