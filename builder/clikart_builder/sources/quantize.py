"""`--quantize`: a source whose linear layers are quantized, as if it had been published so.

Every later stage, the oracles too, then sees the dequantized model. The embedding, the vocabulary
projection and the routers stay as they are: they are a small share, and the most sensitive.
"""

from __future__ import annotations

import re
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir
import torch

from clikart_builder.decoder.load import Decoder
from clikart_builder.graph.edit import PRODUCTS, follow, tidy
from clikart_builder.graph.quantized import Dequantized, Element
from clikart_builder.graph.readers import Reader, expert_readers, readers
from clikart_builder.model_files import SourceError
from clikart_builder.sources.find import Source
from clikart_builder.sources.quantized.decode import is_quantized
from clikart_builder.sources.quantized.module import QuantizedWeight
from clikart_builder.sources.quantized.quantizer import Quantizer
from clikart_builder.sources.quantized.split import inputs_first
from clikart_builder.sources.weightless import is_held

if TYPE_CHECKING:
    from clikart_builder.sources.checkpoint import Checkpoint

_SMALLEST = 64
"""A matrix with a shorter side is a gate of some kind, and saves nothing."""
_ROUTERS = re.compile(r"(router|\.gate)(\.\w+)?\.weight$|vis(ion|ual)|audio")


@dataclass(frozen=True, kw_only=True)
class QuantizedSource(Source):
    plain: Source
    quantizer: Quantizer

    def decoder(self, **options: Any) -> Decoder:
        decoder = super().decoder(**options)
        return decoder if self.checkpoint else _quantized_graphs(self.name, decoder, self.quantizer)

    def fingerprint(self, decoder: Decoder, changes: Any = ()) -> str:
        return super().fingerprint(decoder, [*changes, self.quantizer.element])


def quantized_source(source: Source, element: Element) -> Source:
    """It reads one weight at a time."""
    kept = {field.name: getattr(source, field.name) for field in fields(source)}
    try:
        quantizer = Quantizer(element)
        if source.checkpoint is not None:
            kept["checkpoint"] = _quantized_checkpoint(source.checkpoint, quantizer)
    except OSError as error:
        raise SourceError(
            f"Could not keep the quantized weights of {source.name}: {error}. Free some space, or "
            "set CLIKART_CACHE_DIR to another folder."
        ) from error
    return QuantizedSource(**kept, plain=source, quantizer=quantizer)


def _quantized_checkpoint(checkpoint: Checkpoint, quantizer: Quantizer) -> Checkpoint:
    weights, matrices = dict(checkpoint.weights), _matrices(checkpoint)
    already = any(map(is_quantized, weights.values()))
    _check(str(checkpoint.folder), already, bool(matrices))
    # The copy has its own small weights. The large ones are read from `weights` when they are used.
    large = {
        id(t): t for t in checkpoint.model.state_dict(keep_vars=True).values() if not is_held(t)
    }
    model = deepcopy(checkpoint.model, large)
    for name, transposed in matrices.items():
        values = weights[name].read()
        quantized = quantizer(name, values.mT if transposed else values)
        weights[name] = QuantizedWeight.of(quantized, weights[name].sources, transposed)
        if is_held(parameter := model.get_parameter(name)):
            parameter.data.copy_(weights[name].read())
    return replace(checkpoint, model=model, weights=weights)


def _matrices(checkpoint: Checkpoint) -> dict[str, bool]:
    """The parameters to quantize, and whether each is `[..., K, N]`."""
    from transformers.pytorch_utils import Conv1D

    found, head = {}, checkpoint.model.get_output_embeddings()
    for prefix, module in checkpoint.model.named_modules():
        is_linear = isinstance(module, torch.nn.Linear | Conv1D) and module is not head
        for name, parameter in module.named_parameters(prefix, recurse=False):
            stacked = parameter.ndim == 3 and ("experts" in name or hasattr(module, "num_experts"))
            if not (stacked or (is_linear and parameter.ndim == 2)) or _ROUTERS.search(name):
                continue
            if name in checkpoint.weights and min(parameter.shape[-2:]) >= _SMALLEST:
                found[name] = isinstance(module, Conv1D) or inputs_first(module)
    return found


def _quantized_graphs(name: str, decoder: Decoder, quantizer: Quantizer) -> Decoder:
    """The file's own graph and the lowered one share their weights, and get the same new ones."""
    found, original = list(readers(decoder.model.graph)), decoder.original.graph
    found += expert_readers(decoder.model.graph)
    shared = {id(value.const_value) for value in original.initializers.values()}
    shared -= {id(reader.value.const_value) for reader in found if _stays(reader)}
    chosen = {id(r.value.const_value): r for r in found if id(r.value.const_value) in shared}
    _check(name, any(reader.quantized for reader in found), bool(chosen))
    new = {}
    for key, reader in chosen.items():
        assert reader.value.const_value is not None
        values = torch.from_numpy(np.array(reader.value.const_value.numpy()))
        weight = quantizer(str(reader.value.name), values.mT if reader.transposed else values)
        new[key] = Dequantized(weight, transposed=reader.transposed)

    def changed(model: ir.Model) -> ir.Model:
        model = tidy(model)
        for value in model.graph.initializers.values():
            value.const_value = new.get(id(value.const_value), value.const_value)
        return model

    return replace(decoder, model=changed(decoder.model), original=changed(decoder.original))


def _stays(reader: Reader) -> bool:
    """An embedding, a gate, a head, which no product follows, or a router, which TopK does."""
    assert reader.value.const_value is not None
    shape = reader.value.const_value.shape.numpy()
    if reader.is_lookup or min(shape[-2:]) < _SMALLEST:
        return True
    if len(shape) == 3:
        return False
    uses = follow(reader.node.outputs[0], lambda node: node.op_type not in PRODUCTS)
    ends = (node.op_type for node, _ in uses if node.op_type in PRODUCTS | {"TopK"})
    return next(ends, "TopK") == "TopK"


def _check(name: str, already: bool, any_found: bool) -> None:
    if already:
        raise SourceError(f"{name} is quantized already. Build it without --quantize.")
    if not any_found:
        raise SourceError(
            f"{name} has no linear layer of {_SMALLEST} by {_SMALLEST} or more to quantize. Build "
            "it without --quantize."
        )
