"""Loads an ONNX decoder, without its weights, into the one form that every later stage reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from clikart_builder.decoder.detect import detect
from clikart_builder.decoder.encoder import Encoder
from clikart_builder.decoder.inner import open_inner
from clikart_builder.decoder.lowering import lower
from clikart_builder.decoder.normalize import upgrade_opset, use_tied_weights_in_place, widen
from clikart_builder.decoder.qdq import read_qdq
from clikart_builder.graph.edit import BOOL, FLOAT, MOVERS, branch, follow, replace, tidy
from clikart_builder.graph.files import read_model
from clikart_trt.bundle.signature import Signature
from clikart_trt.specs import DEFAULT_ENCODER_LEN

DENSE_POSITIONS = "positions_with_dense_attention"
"""Names the table that ends where an exported model's sparse attention starts to leave out keys."""


@dataclass(frozen=True)
class Decoder:
    model: ir.Model
    """float32, with standard operators only and attention written out as two products."""
    signature: Signature
    original: ir.Model
    """float32, with its fused operators: what the bundle is compared with."""
    config: dict[str, Any]
    files: list[Path]
    encoder: Encoder | None = None
    """Set if the bundle is to hold the encoder too."""
    encoder_len: int = DEFAULT_ENCODER_LEN
    """The most positions of an encoder's output."""
    long_rope: bool = False
    """Both graphs use LongRoPE's long factors at every position."""


def load_decoder(path: str | Path, config: dict[str, Any] | None = None, **ends: Any) -> Decoder:
    original, files = read_model(Path(path))
    return decoder_of(original, config, files, **ends)


def decoder_of(
    original: ir.Model,
    config: dict[str, Any] | None = None,
    files: Sequence[Path] = (),
    *,
    outputs: Sequence[str] = (),
    embeddings: bool = True,
) -> Decoder:
    """`outputs` are further ones to keep. With `embeddings`, our own export takes those too."""
    inner, added = open_inner(original, outputs, embeddings)
    widen(original)
    original = read_qdq(with_branch(original, past=True))
    use_tied_weights_in_place(original)
    original = tidy(original)
    model = tidy(original)
    upgrade_opset(model)
    model = lower(model)
    signature = detect(model, outputs, inner, added)
    for value in original.graph.outputs:
        if value.name in inner:
            value.dtype = FLOAT
    return Decoder(model, signature, original, config or {}, list(files))


def with_branch(model: ir.Model, *, past: bool) -> ir.Model:
    """Of a merged decoder, keeps one branch. That which reads the past takes an empty one too."""
    inputs = [value for value in model.graph.inputs if value.const_value is None]
    model.graph.inputs[:] = inputs  # older files list their weights as inputs
    for flag in (value for value in inputs if value.dtype == BOOL):
        for node, _ in list(follow(flag, lambda node: node.op_type in MOVERS)):
            if node.op_type == "If":
                for old, new in zip(node.outputs, branch(node, past).outputs, strict=True):
                    replace(old, new)
    return tidy(model)
