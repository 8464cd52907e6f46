"""Writes a bundle so that nothing is ever lost."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from clikart_trt.bundle.atomic import staged_folder
from clikart_trt.bundle.manifest import Manifest
from clikart_trt.bundle.reader import MANIFEST, Bundle, BundleError, record_of


class BundleWriter:
    """Stages a bundle beside `target`, and renames it into place when the block ends cleanly.

        with BundleWriter(target) as writer:
            (writer.folder / "model.plan").write_bytes(plan)
            bundle = writer.seal(manifest)    # usable here, and at `target` afterwards

    Only an empty folder, or a bundle that holds nothing but its own files, is ever replaced.
    """

    folder: Path

    def __init__(self, target: str | os.PathLike[str]) -> None:
        self.target = Path(target).expanduser().resolve()
        self._bundle: Bundle | None = None
        self._block = self._write()

    def __enter__(self) -> BundleWriter:
        self._block.__enter__()
        return self

    def __exit__(self, *exception: Any) -> bool | None:
        return self._block.__exit__(*exception)

    def seal(self, manifest: Manifest) -> Bundle:
        """Records every file under `folder` in the manifest, and writes that."""
        names = sorted(_files_under(self.folder) - {MANIFEST})
        with ThreadPoolExecutor() as threads:
            records = threads.map(record_of, [self.folder / name for name in names])
            manifest = replace(manifest, files=dict(zip(names, records, strict=True)))
        manifest.check_paths()
        (self.folder / MANIFEST).write_text(manifest.to_json(), encoding="utf-8")
        self._bundle = Bundle(self.folder, manifest, intact=names)
        return self._bundle

    @contextmanager
    def _write(self) -> Iterator[None]:
        try:
            _require_replaceable(self.target)
            with staged_folder(self.target) as self.folder:
                yield
                if self._bundle is None:
                    raise BundleError(f"The bundle for {self.target} was never sealed.")
                for name in (*self._bundle.manifest.files, MANIFEST):
                    # A full disk may only be reported now, and a power cut must not find the
                    # rename on disk before the data.
                    with (self.folder / name).open("rb+") as file:
                        os.fsync(file.fileno())
                # A build takes minutes, in which someone may have put files there.
                _require_replaceable(self.target)
        except OSError as error:
            # NumPy reports a short write with no number.
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, None)
            fix = " If the disk is full, free some space or choose another folder." if full else ""
            raise BundleError(
                f"The build stopped, and {self.target} is unchanged: {error}.{fix}"
            ) from error
        self._bundle.path = self.target


def _files_under(folder: Path) -> set[str]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix() for path in found}


def _require_replaceable(target: Path) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise BundleError(f"{target} is a file. A bundle is a folder: choose another path.")
    if target.is_mount() or Path.cwd().is_relative_to(target):
        raise BundleError(
            f"A bundle is renamed into place, so it cannot replace {target}, which is a mount "
            f"point or holds the working folder. Choose a folder inside, like {target / 'bundle'}."
        )
    if not any(target.iterdir()):
        return
    try:
        # Read loosely, so that a bundle of any format version can be rebuilt.
        manifest = json.loads((target / MANIFEST).read_bytes())
        own = (
            {MANIFEST, *manifest["files"]}
            if {"format_version", "artifacts"} <= {*manifest}
            else None
        )
    except (OSError, ValueError, KeyError, TypeError):
        own = None
    if own is None:
        raise BundleError(
            f"{target} is not empty and is not a bundle, so it will not be replaced. "
            "Choose a new or empty folder."
        )
    if strangers := _files_under(target) - own:
        raise BundleError(
            f"{target} holds {min(strangers)}, which is not part of the bundle and would be lost. "
            "Move it out, or choose another folder."
        )
