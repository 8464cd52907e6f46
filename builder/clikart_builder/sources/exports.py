"""Exports a transformers checkpoint to an ONNX decoder, once: exports are kept on disk."""

import json
import os
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import xxhash
from filelock import FileLock

from clikart_builder.model_files import SourceError, checkpoint_files, read_json
from clikart_plugins.cuda.diskcache import cache_folder
from clikart_trt.bundle import record_of
from clikart_trt.bundle.atomic import staged_folder

# Raise this when the exported graph changes, so that older exports are made again.
EXPORT_VERSION = 1


def exported(name: str, folder: Path, *, trust_remote_code: bool = False) -> Path:
    """The ONNX file of the checkpoint in `folder`. One export is kept for each model `name`."""
    entry = cache_folder("exports") / xxhash.xxh64(os.fsencode(name)).hexdigest()
    origin = _describe(name, folder, trust_remote_code)
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            if not _is_current(entry, origin):
                from clikart_builder.sources.checkpoint import export

                with staged_folder(entry) as staged:
                    export(folder, staged / "model.onnx", trust_remote_code=trust_remote_code)
                    (staged / "export.json").write_text(_stamp(staged, origin), encoding="ascii")
    except OSError as error:
        raise SourceError(
            f"Could not export {name} to {entry.parent}: {error}. Free some space there, or set "
            "CLIKART_CACHE_DIR to another folder."
        ) from error
    return entry / "model.onnx"


def _describe(name: str, folder: Path, trust_remote_code: bool) -> dict[str, object]:
    """Everything that the export depends on. In the hub's cache a real path names the content."""
    files = [*checkpoint_files(folder), *sorted(folder.glob("*.py") if trust_remote_code else ())]
    return {
        "model": name,
        "versions": [EXPORT_VERSION, version("transformers"), version("torch")],
        "trust_remote_code": trust_remote_code,
        "config": read_json(folder / "config.json"),
        "files": [[str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns] for f in files],
    }


def _stamp(entry: Path, origin: dict[str, object]) -> str:
    records = {file.name: asdict(record_of(file)) for file in sorted(entry.glob("model.onnx*"))}
    return json.dumps({"origin": origin, "export": records}, indent=1)


def _is_current(entry: Path, origin: dict[str, object]) -> bool:
    """Whether `entry` was made from `origin`, and is undamaged."""
    stamp = entry / "export.json"
    return stamp.is_file() and stamp.read_bytes() == _stamp(entry, origin).encode()
