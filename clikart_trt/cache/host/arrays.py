"""Small array helpers for the bookkeeping."""

import reprlib
import struct
from collections.abc import Sequence

import numpy as np

from clikart_plugins.errors import CacheError

Ints = np.ndarray | Sequence[int]
NOTHING = np.empty(0, np.int64)


def whole_numbers(values: Ints, what: str) -> np.ndarray:
    """A `[n]` int64 copy of `values`, which must each fit 32 bits with no sign."""
    try:
        if isinstance(values, (list, tuple, range)):
            # Three times as fast as np.array, and it checks the types and the range as it goes.
            packed = struct.pack(f"{len(values)}I", *values)
            return np.frombuffer(packed, np.uint32).astype(np.int64)
        array = np.asarray(values)
        if array.ndim == 1 and array.dtype.kind in "iub":
            # These are several times as fast as `min` and `max`, on a step's few values.
            ends = (
                (array.item(array.argmin()), array.item(array.argmax())) if len(array) else (0, 0)
            )
            if ends[0] >= 0 and ends[1] < 2**32:
                return array.astype(np.int64)
    except (struct.error, TypeError):
        pass
    raise CacheError(
        f"{what} must be one flat list of whole numbers from 0 to 2**32 - 1, "
        f"not {reprlib.repr(values)}."
    )


def spans(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (i, value) with `starts[i] <= value < stops[i]`, as two arrays. No span is negative."""
    sizes = stops - starts
    which = sizes.nonzero()[0]
    if not np.count_nonzero(sizes > 1):
        return which, starts[which]
    which = np.repeat(which, sizes[which])
    return which, np.arange(len(which)) + (stops - sizes.cumsum())[which]
