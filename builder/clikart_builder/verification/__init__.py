"""Compares a bundle with the model that it was built from."""

import lazy_loader

# Polygraphy imports this package's extension on every run.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
