"""Compiled things kept between runs. Losing an entry only ever costs the time to make it again.

An entry starts with its own checksum, so a damaged one reads as absent. It is renamed into place,
so processes that race each see a whole one.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import xxhash

DIGEST_BYTES = 16


def cache_folder(kind: str) -> Path:
    """The folder for one kind of entry, under `$CLIKART_CACHE_DIR` or the user's cache."""
    if chosen := os.environ.get("CLIKART_CACHE_DIR"):
        return Path(chosen, kind)
    from platformdirs import user_cache_path  # `make gpu-check` runs without it

    return user_cache_path("clikart-trt") / kind


def read(name: str) -> bytes | None:
    """None if the entry is absent or damaged."""
    try:
        entry = _path(name).read_bytes()
    except OSError:
        return None
    digest, content = entry[:DIGEST_BYTES], entry[DIGEST_BYTES:]
    return content if xxhash.xxh128_digest(content) == digest else None


def write(name: str, content: bytes) -> None:
    """Does nothing where the cache cannot be written."""
    with contextlib.suppress(OSError):
        path = _path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            draft = Path(staging) / path.name
            draft.write_bytes(xxhash.xxh128_digest(content) + content)
            draft.replace(path)


def cached(recipe: object, make: Callable[[], bytes]) -> bytes:
    """What `make` returns, kept under the `repr` of all that it depends on."""
    name = repr(recipe)
    content = read(name)
    if content is None:
        content = make()
        write(name, content)
    return content


def _path(name: str) -> Path:
    return cache_folder("compiled") / xxhash.xxh128_hexdigest(name.encode())
