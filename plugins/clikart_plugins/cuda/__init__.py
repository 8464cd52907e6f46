"""Compiling and launching kernels, uploads from pinned memory, and the disk cache."""
