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


DECODER, ENCODER = "model.onnx", "encoder.onnx"


def exported(name: str, checkpoint: Checkpoint, part: str = DECODER) -> ir.Model:
    """The checkpoint as an ONNX graph with lazy weights. One export is kept for each `name`."""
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

                graphs = export.weightless_graphs(checkpoint)
                with staged_folder(entry) as staged:
                    for graph, file in zip(graphs, (DECODER, ENCODER), strict=False):
                        ir.save(graph, staged / file)
                    (staged / "export.json").write_text(_stamp(staged, origin), encoding="ascii")
            graph = ir.load(entry / part)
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
    digests = [record_of(file).xxh128 for file in sorted(entry.glob("*.onnx"))]
    return json.dumps({"origin": origin, "export": digests})


def _is_current(entry: Path, origin: object) -> bool:
    """Whether `entry` was made from `origin`, and is undamaged."""
    stamp = entry / "export.json"
    return stamp.is_file() and stamp.read_bytes() == _stamp(entry, origin).encode()
