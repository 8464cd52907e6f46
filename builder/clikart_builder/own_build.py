"""The parts of a build, for those who have a TensorRT build of their own."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clikart_builder.graph.files import write_model
from clikart_builder.layouts.analysis import analyze
from clikart_builder.layouts.profiles import without_added
from clikart_builder.model_files import read_json
from clikart_builder.options import KV, BuildOptions
from clikart_builder.sources.exports import ENCODER, exported
from clikart_builder.sources.find import Source, resolve
from clikart_builder.sources.side_files import QUANTIZATION_FILES, QUANTIZATION_KEYS
from clikart_plugins.errors import ClikartError

if TYPE_CHECKING:
    from polygraphy.backend.trt import Profile

_MODEL = "model.onnx"
_SETTINGS = ("config.json", "generation_config.json", "genai_config.json")


def optimization_profiles(
    model: str | os.PathLike[str],
    kv: KV = None,
    *,
    max_tokens: int | None = None,
    encoder_len: int | None = None,
    trust_remote_code: bool = False,
) -> list[Profile]:
    """Profiles for Polygraphy's `CreateConfig`, over every input of the model's own ONNX file.

    For a checkpoint, that is the file that `export` writes. The options are those of `build`.
    """
    from clikart_builder.targets.polygraphy_profile import DecoderProfile

    sizes: dict[str, Any] = {"kv": kv, "max_tokens": max_tokens, "encoder_len": encoder_len}
    options = BuildOptions(layout="concat", follow="graph", **sizes)
    analysis = analyze(resolve(model, trust_remote_code=trust_remote_code), options)
    return list(map(DecoderProfile.of, without_added(analysis.profiles, analysis.signature)))


def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    adapter: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Writes `model` as an ONNX decoder, with its weights, settings and tokenizer beside it.

    A checkpoint's encoder goes beside it, as `encoder.onnx`.
    `out` is a new or empty folder, and stays so if this raises. Returns the .onnx file.
    """
    folder = Path(out).expanduser().absolute()
    try:
        _require_empty(folder)
        source = resolve(model, adapter=adapter, trust_remote_code=trust_remote_code)
        graph = source.graph()
        existed = folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryDirectory(dir=folder, prefix=".clikart-") as scratch:
                staged = Path(scratch)
                source.save_tokenizer(staged)
                _copy_settings(source, staged)
                write_model(graph, staged / _MODEL)
                if source.checkpoint and source.config.get("is_encoder_decoder"):
                    write_model(exported(source.name, source.checkpoint, ENCODER), staged / ENCODER)
                _require_empty(folder, but=staged)
                # The graph comes last, so a folder that has it is whole.
                for path in sorted(staged.iterdir(), key=lambda path: path.name == _MODEL):
                    path.rename(folder / path.name)
        finally:
            if not existed and not any(folder.iterdir()):
                folder.rmdir()
    except OSError as error:
        raise ClikartError(f"Cannot export to {folder}: {error}.") from error
    return folder / _MODEL


def _copy_settings(source: Source, folder: Path) -> None:
    for home in reversed(source.folders):
        for name in (*_SETTINGS, *(QUANTIZATION_FILES if source.onnx else ())):
            if (home / name).is_file():
                shutil.copyfile(home / name, folder / name)
    if source.checkpoint is not None:  # Its weights are written dequantized.
        config = read_json(folder / "config.json")
        for part in (config, config.get("text_config") or {}):
            for key in QUANTIZATION_KEYS:
                part.pop(key, None)
        (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="ascii")


def _require_empty(folder: Path, but: Path | None = None) -> None:
    if folder.is_dir():
        held = next((path.name for path in sorted(folder.iterdir()) if path != but), None)
        fault = held and f"already holds {held}"
    else:
        fault = "is not a folder" if os.path.lexists(folder) else None
    if fault:
        raise ClikartError(f"{folder} {fault}. Export to a new or empty folder.")
