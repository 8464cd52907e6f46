"""Layers whose state has a fixed size: short convolutions, linear attention and Mamba scans."""
