"""A bundle on disk: its manifest, what its backends run, and how it is read and written."""

from clikart_trt.bundle.reader import MANIFEST, Bundle, BundleError, record_of
from clikart_trt.bundle.writer import BundleWriter

__all__ = ["MANIFEST", "Bundle", "BundleError", "BundleWriter", "record_of"]
