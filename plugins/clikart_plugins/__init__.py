"""The ops that run beside the dense layers: their definitions, kernels and TensorRT plugin."""

import lazy_loader

# The stub's names load on first use, since every command imports this package for its errors.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
