"""Builds bundles from ONNX decoders and Hugging Face models, and checks them."""

import lazy_loader

import clikart_trt  # noqa: F401  # it turns onnxruntime's telemetry off, so it must come first

# The stub's names load on first use, so that each pays only for its own imports.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
