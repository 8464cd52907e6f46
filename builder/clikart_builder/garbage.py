"""Keeps Python's cycle collector from taking a sixth of a build."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Graphs are millions of small objects, and by default it walks them again and again."""
    before = gc.get_threshold()
    gc.set_threshold(max(before[0], 200_000), max(before[1], 100), before[2])
    try:
        yield
    finally:
        gc.set_threshold(*before)
