"""Asks Linux for 2 MB pages, which many distributions give only when asked.

A decode step reads every weight and key once. With 4 kB pages, looking up their addresses takes up
to a fifth of its time. These are hints: where the kernel refuses one, nothing changes.
"""

import ctypes
import mmap
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25
_AT_ONCE = 32 << 20
"""Bytes. The process cannot end during a move."""
_MAPS = Path("/proc/self/smaps")
_ANONYMOUS = re.compile(r"^(\w+)-(\w+) rw-p \w+ 00:00 .*?^Rss: +(\d+) kB", re.M | re.S)


def ask_for_huge_pages(untouched: torch.Tensor) -> None:
    """For the whole of a tensor's storage, as it is first written."""
    if _MAPS.exists():
        storage = untouched.untyped_storage()
        _advise(storage.data_ptr(), storage.data_ptr() + storage.nbytes(), _MADV_HUGEPAGE)


@contextmanager
def moving_to_huge_pages() -> Iterator[None]:
    """Moves the memory that is filled during the block, afterwards and in the background."""
    before = _filled()
    yield
    threading.Thread(target=_move, args=[_filled() - before], daemon=True).start()


def _move(ranges: set[tuple[int, int]]) -> None:
    for start, stop in ranges:
        for at in range(start - start % _AT_ONCE, stop, _AT_ONCE):
            _advise(max(at, start), min(at + _AT_ONCE, stop), _MADV_COLLAPSE)


def _filled() -> set[tuple[int, int]]:
    """The process's own ranges of memory, but for those with holes, which a move would fill."""
    found = _ANONYMOUS.findall(_MAPS.read_text(errors="replace")) if _MAPS.exists() else ()
    ranges = ((int(start, 16), int(stop, 16), int(used) << 10) for start, stop, used in found)
    return {(start, stop) for start, stop, used in ranges if used > 0.8 * (stop - start)}


def _advise(start: int, stop: int, advice: int) -> None:
    start += -start % mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(max(0, stop - start)), advice)
