"""Reads the small files of a model folder as users really save them."""

import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from clikart_plugins.errors import ClikartError
from clikart_trt.bundle import record_of

_LFS_POINTER = b"version https://git-lfs"
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_BOM = b"\xef\xbb\xbf"


class SourceError(ClikartError):
    """A model that cannot be found, read or exported."""


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    refuse_lfs_pointer(path)
    try:
        data = json.loads(path.read_bytes())
    except ValueError as error:
        raise SourceError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise SourceError(f"{path} must hold a JSON object, not a {type(data).__name__}.")
    return data


def digest_of(files: Sequence[Path], changes: Sequence[object] = ()) -> str:
    """Names the content of `files`, and `changes` to it."""
    with ThreadPoolExecutor() as threads:
        parts = [*(record.xxh128 for record in threads.map(record_of, files)), *map(repr, changes)]
    return xxhash.xxh128_hexdigest("".join(parts).encode())


def refuse_lfs_pointer(path: Path) -> None:
    if _starts_with(path, _LFS_POINTER):
        raise SourceError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")


@contextmanager
def clean_view(*folders: Path) -> Iterator[Path]:
    """A folder of links to the files in `folders`, the first of a name winning.

    transformers reads one folder only, and fails on a byte-order mark. Text files that have one
    are copied without it.
    """
    with tempfile.TemporaryDirectory(prefix="clikart-") as scratch:
        view = Path(scratch)
        for path in (path for folder in folders for path in folder.iterdir()):
            if (view / path.name).exists() or not path.exists():
                continue
            if path.suffix in (".json", ".jinja", ".txt") and _starts_with(path, _BOM):
                (view / path.name).write_bytes(path.read_bytes().removeprefix(_BOM))
            else:
                (view / path.name).symlink_to(path)
        yield view


def first_line(error: BaseException) -> str:
    """What a library's long error says, short enough to end one of our messages."""
    text = _COLOURS.sub("", str(error)).strip() or type(error).__name__
    # A line that ends in a colon has its cause on the next.
    return re.sub(r":\s*\n\s*", ": ", text).splitlines()[0][:300].rstrip(". ")


def _starts_with(path: Path, prefix: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(prefix)) == prefix
