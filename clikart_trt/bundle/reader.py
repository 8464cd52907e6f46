"""A bundle on disk: opened with its files checked."""

from __future__ import annotations

import os
import shlex
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from hashlib import file_digest
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import xxhash

from clikart_plugins.errors import ClikartError
from clikart_trt.bundle.formats import read_manifest
from clikart_trt.bundle.manifest import FileRecord, Manifest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MANIFEST = "manifest.json"


class BundleError(ClikartError):
    """A bundle that is damaged or absent, or a place where one may not be written."""


class Bundle:
    """A folder that `build` wrote: `manifest.json`, each backend's files and the tokenizer."""

    def __init__(self, path: Path, manifest: Manifest, intact: Iterable[str] = ()) -> None:
        """`intact` names the files whose hashes need no checking."""
        self.path = path
        self.manifest = manifest
        self._intact = {name: _stamp(path / name) for name in intact}
        """What each file was like when its hash was right."""
        self.in_place = False
        """For checks of a large model: the CPU backend reads its weights from the files at every
        step. That takes little memory, is slow, and follows any change to the files."""

    def __repr__(self) -> str:
        return f"Bundle.open({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Bundle:
        """Reads the manifest and checks every file's size. Hashes are checked by `file`."""
        folder = Path(path).expanduser().absolute()
        if not (folder / MANIFEST).is_file():
            cause = f"it has no {MANIFEST}" if folder.exists() else "there is no such folder"
            raise BundleError(
                f"{folder} is not a bundle: {cause}. Make one with `clikart-trt build`."
            )
        try:
            bundle = cls(folder, read_manifest((folder / MANIFEST).read_bytes()))
        except (ClikartError, OSError) as error:
            raise BundleError(f"Cannot read {folder / MANIFEST}: {error}.") from None
        for name, record in bundle.manifest.files.items():
            if not (folder / name).is_file():
                raise bundle._damaged(name, "is missing")
            if (size := (folder / name).stat().st_size) != record.size:
                raise bundle._damaged(name, f"is damaged: it has {size} bytes, not {record.size}")
        return bundle

    @property
    def rebuild_command(self) -> str:
        """The shell command that builds this bundle again, in place."""
        source, options = self.manifest.source, self.manifest.build_options
        return shlex.join(["clikart-trt", "build", source, "-o", str(self.path), *options])

    def file(self, relative: str) -> Path:
        """The path of one of the bundle's files, once its hash has been checked.

        So has every file in its folder, since a graph reads its weights from beside it.
        """
        if relative not in self.manifest.files:
            raise self._damaged(relative, "is not in the manifest")
        if not self._is_intact(relative):
            folder = PurePosixPath(relative).parent
            self._check([n for n in self.manifest.files if PurePosixPath(n).parent == folder])
        return self.path / relative

    @contextmanager
    def reading(self, *names: str) -> Iterator[None]:
        """Checks these files, and raises if one changes before the block ends.

        Whoever reads them must copy what they keep: a file may be overwritten at any later time.
        """
        for name in names:
            self.file(name)
        try:
            yield
        finally:
            if changed := [name for name in names if not self._is_intact(name)]:
                raise self._damaged(changed[0], "changed while it was being read")

    def check(self) -> None:
        """Checks the hash of every file, whichever backend it serves."""
        self._check(list(self.manifest.files))

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Loads the tokenizer, running no code from the bundle. None if the model had none."""
        folder = self.manifest.tokenizer
        if folder is None:
            return None
        from transformers import AutoTokenizer

        own = [name for name in self.manifest.files if PurePosixPath(name).is_relative_to(folder)]
        with self.reading(*own), tempfile.TemporaryDirectory() as view:
            # Only the listed files: a stray one beside them could change the tokenizer.
            for name in own:
                link = Path(view, PurePosixPath(name).relative_to(folder))
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(self.path / name)
            return AutoTokenizer.from_pretrained(
                view, trust_remote_code=False, local_files_only=True
            )

    def _is_intact(self, name: str) -> bool:
        return name in self._intact and self._intact[name] == _stamp(self.path / name)

    def _check(self, names: list[str]) -> None:
        with ThreadPoolExecutor() as threads:
            list(threads.map(self._check_one, [n for n in names if not self._is_intact(n)]))

    def _check_one(self, name: str) -> None:
        stamp = _stamp(self.path / name)
        try:
            record = record_of(self.path / name)
        except OSError as error:
            raise self._damaged(name, f"cannot be read ({error.strerror})") from None
        if record != self.manifest.files[name]:
            raise self._damaged(name, "is damaged: its hash is not the manifest's")
        self._intact[name] = stamp

    def _damaged(self, name: str, fault: str) -> BundleError:
        return BundleError(
            f"In the bundle {self.path}, {name} {fault}. "
            f"Copy the bundle again, or rebuild it: {self.rebuild_command}"
        )


def _stamp(path: Path) -> tuple[int, ...]:
    """It changes with any write, even one that restores the file's size and modification time."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns


def record_of(path: Path) -> FileRecord:
    with path.open("rb") as file:
        digest = file_digest(file, xxhash.xxh128)
    return FileRecord(size=path.stat().st_size, xxh128=digest.hexdigest())
