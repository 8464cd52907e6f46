"""Replaces a folder in one step, so that a failure or a kill never leaves half of it."""

import ctypes
import glob
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yields an empty folder beside `target`, which takes `target`'s place on a clean exit.

    Whatever `target` held is then deleted: the caller checks that this is allowed.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name}.clikart-staging-"
    for abandoned in target.parent.glob(f"{glob.escape(prefix)}*"):
        _clear_if_abandoned(abandoned, target)

    stage = Path(tempfile.mkdtemp(prefix=prefix, dir=target.parent))
    try:
        with FileLock(stage / "lock"):
            (stage / "new").mkdir()
            yield stage / "new"
            if not _exchange(stage / "new", target):
                with suppress(FileNotFoundError):
                    target.rename(stage / "old")
                (stage / "new").rename(target)
    finally:
        _clear(stage, target)


def _clear_if_abandoned(stage: Path, target: Path) -> None:
    """Clears what a killed process left. A live one holds the lock from before it makes `new`."""
    with suppress(Timeout, OSError):
        if (stage / "new").exists() or (stage / "old").exists():
            with FileLock(stage / "lock", timeout=0):
                _clear(stage, target)


def _clear(stage: Path, target: Path) -> None:
    if (stage / "old").exists() and not target.exists():
        (stage / "old").rename(target)
    shutil.rmtree(stage, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders atomically. False if one is absent or the file system (NFS) cannot."""
    if sys.platform != "linux":
        return False
    paths = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    return bool(ctypes.CDLL(None).renameat2(*paths, _RENAME_EXCHANGE) == 0)
