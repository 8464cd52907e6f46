"""A bundle on disk: opened with its files checked."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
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
        self._intact = set(intact)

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
        if relative not in self._intact:
            folder = PurePosixPath(relative).parent
            self._check([n for n in self.manifest.files if PurePosixPath(n).parent == folder])
        return self.path / relative

    def check(self) -> None:
        """Checks the hash of every file, whichever backend it serves."""
        self._check(list(self.manifest.files))

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Loads the tokenizer, running no code from the bundle. None if the model had none."""
        folder = self.manifest.tokenizer
        if folder is None:
            return None
        from transformers import AutoTokenizer

        self._check([n for n in self.manifest.files if PurePosixPath(n).is_relative_to(folder)])
        return AutoTokenizer.from_pretrained(
            self.path / folder, trust_remote_code=False, local_files_only=True
        )

    def _check(self, names: list[str]) -> None:
        with ThreadPoolExecutor() as threads:
            list(threads.map(self._check_one, [n for n in names if n not in self._intact]))

    def _check_one(self, name: str) -> None:
        try:
            record = record_of(self.path / name)
        except OSError as error:
            raise self._damaged(name, f"cannot be read ({error.strerror})") from None
        if record != self.manifest.files[name]:
            raise self._damaged(name, "is damaged: its hash is not the manifest's")
        self._intact.add(name)

    def _damaged(self, name: str, fault: str) -> BundleError:
        return BundleError(
            f"In the bundle {self.path}, {name} {fault}. "
            f"Copy the bundle again, or rebuild it: {self.rebuild_command}"
        )


def record_of(path: Path) -> FileRecord:
    with path.open("rb") as file:
        digest = file_digest(file, xxhash.xxh128)
    return FileRecord(size=path.stat().st_size, xxh128=digest.hexdigest())
