"""Keeps each checkpoint's export on disk. It holds no weights, and is known by content."""

from __future__ import annotations

import json
import os
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir
import xxhash
from filelock import FileLock

from clikart_builder.model_files import SourceError
from clikart_plugins.cuda.diskcache import cache_folder
from clikart_trt.bundle import record_of
from clikart_trt.bundle.atomic import staged_folder

if TYPE_CHECKING:
    from clikart_builder.sources.checkpoint import Checkpoint


def exported(name: str, checkpoint: Checkpoint) -> ir.Model:
    """The checkpoint as an ONNX decoder with lazy weights. One export is kept for each `name`."""
    entry = cache_folder("exports") / xxhash.xxh64(os.fsencode(name)).hexdigest()
    origin = {
        "model": name,
        "content": checkpoint.digest,
        "class": type(checkpoint.model).__module__,
        "versions": [_exporter_digest(), version("transformers"), version("torch")],
    }
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            if not _is_current(entry, origin):
                from clikart_builder.sources import export

                graph = export.weightless_graph(checkpoint)
                with staged_folder(entry) as staged:
                    ir.save(graph, staged / "model.onnx")
                    (staged / "export.json").write_text(_stamp(staged, origin), encoding="ascii")
            graph = ir.load(entry / "model.onnx")
    except OSError as error:
        raise SourceError(
            f"Could not export {name} to {entry.parent}: {error}. Free some space there, or set "
            "CLIKART_CACHE_DIR to another folder."
        ) from error
    return checkpoint.bind(graph)


@cache
def _exporter_digest() -> str:
    """Another release of this folder may trace another graph."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return xxhash.xxh64_hexdigest(b"".join(file.read_bytes() for file in files))


def _stamp(entry: Path, origin: object) -> str:
    return json.dumps({"origin": origin, "export": record_of(entry / "model.onnx").xxh128})


def _is_current(entry: Path, origin: object) -> bool:
    """Whether `entry` was made from `origin`, and is undamaged."""
    stamp = entry / "export.json"
    whole = stamp.is_file() and (entry / "model.onnx").is_file()
    return whole and stamp.read_bytes() == _stamp(entry, origin).encode()
