"""Describes a model as it would be built, or a bundle as it was, in plain JSON values."""

from __future__ import annotations

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clikart_builder.garbage import collecting_seldom
from clikart_builder.layouts.profiles import polygraphy_flags, trtexec_flags, without_added
from clikart_builder.options import BuildOptions
from clikart_plugins.errors import ClikartError
from clikart_plugins.state import state_bytes
from clikart_trt.bundle import MANIFEST, Bundle
from clikart_trt.bundle.manifest import values_per_token

if TYPE_CHECKING:
    from clikart_builder.layouts.analysis import Analysis
    from clikart_trt.bundle.manifest import Manifest

_BYTES_PER_VALUE = {"float32": 4, "16-bit": 2, "fp8": 1}


def is_bundle(target: str | os.PathLike[str]) -> bool:
    folder = Path(target).expanduser()
    # Some model folders have a manifest.json of their own.
    return (folder / MANIFEST).is_file() and not (folder / "config.json").exists()


@collecting_seldom()
def describe(
    target: str | os.PathLike[str], *, trust_remote_code: bool = False, **options: Any
) -> dict[str, Any]:
    """`options` are those of `build`. They apply to a model; None leaves one at its default."""
    options = {name: value for name, value in options.items() if value is not None}
    if not is_bundle(target):
        return _describe_model(target, trust_remote_code, options)
    if options:
        raise ClikartError(
            f"{target} is a bundle, whose range and layout are fixed. Drop those options, or "
            "inspect its source."
        )
    bundle = Bundle.open(target)
    manifest = bundle.manifest
    return {
        "kind": "bundle",
        "source": manifest.source,
        "quantizing": manifest.quantizing and asdict(manifest.quantizing),
        **_describe_graph(manifest),
        "backends": {
            name: asdict(a) | {"files": a.files} for name, a in manifest.artifacts.items()
        },
        "cost": {name: asdict(a.cost) for name, a in manifest.artifacts.items() if a.cost},
        "size_bytes": sum(record.size for record in manifest.files.values()),
        "has_tokenizer": manifest.tokenizer is not None,
        "rebuild_command": bundle.rebuild_command,
        "notes": ["Attention follows config.json, not the graph."] if manifest.amended else [],
    }


def _describe_model(
    model: str | os.PathLike[str], trust_remote_code: bool, options: dict[str, Any]
) -> dict[str, Any]:
    """What `build` would stop at for want of a flag becomes a note."""
    from clikart_builder.layouts.analysis import analyze
    from clikart_builder.layouts.config import Disagreement
    from clikart_builder.layouts.survey import NotPageable
    from clikart_builder.sources.find import resolve

    source, notes = resolve(model, trust_remote_code=trust_remote_code), []
    notes += source.checkpoint.notes if source.checkpoint else []
    while True:
        try:
            analysis = analyze(source, BuildOptions(**options))
        except (NotPageable, Disagreement) as error:
            option, value = (
                ("layout", "concat") if isinstance(error, NotPageable) else ("follow", "graph")
            )
            if option in options:
                raise
            options[option] = value
            notes.append(f"Shown with --{option} {value}. {error}")
        else:
            return {
                "kind": "model",
                "source": source.name,
                "onnx": source.onnx and str(source.onnx),
                **_describe_graph(analysis, of_source=analysis.layout == "concat"),
                "notes": [*notes, *analysis.notes],
            }


def _describe_graph(graph: Analysis | Manifest, *, of_source: bool = False) -> dict[str, Any]:
    signature = graph.signature
    profiles = without_added(graph.profiles, signature) if of_source else graph.profiles
    values = values_per_token(graph.layout, signature, graph.ops)
    return {
        "layout": graph.layout,
        "vocab": signature.vocab,
        "inputs": [asdict(tensor) for tensor in signature.source_inputs],
        "embedding_size": signature.embedding_size,
        "outputs": [asdict(tensor) for tensor in signature.outputs],
        "kv_inputs": [tensor.name for tensor in signature.kv],
        "layers": [asdict(layer) for layer in graph.ops],
        "kv_bytes_per_token": {name: size * values for name, size in _BYTES_PER_VALUE.items()},
        "state_bytes_per_sequence": 2 * state_bytes(graph.layers),
        "limits": asdict(graph.limits),
        "profiles": [asdict(profile) for profile in graph.profiles],
        "trtexec_flags": trtexec_flags(profiles),
        "polygraphy_flags": polygraphy_flags(profiles),
    }
