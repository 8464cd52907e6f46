"""The cache on its device: the pages, the index tensors, and copies in and out."""
