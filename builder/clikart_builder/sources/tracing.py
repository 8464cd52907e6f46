"""Turns a transformers model into an ONNX graph with past and present tensors."""

import io
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from clikart_builder.model_files import SourceError

OPSET = 18
# All different, and none of them 0 or 1, which tracers take for constants.
_BATCH, _NEW, _PAST = 2, 3, 4


class CachedDecoder(torch.nn.Module):
    """A causal language model whose cache is plain tensors `[batch, kv_heads, past, head_dim]`.

    Sliding layers keep their whole past too, so their window shows in the mask alone.
    """

    def __init__(self, model: Any, name: str) -> None:
        super().__init__()
        self.model = model
        output = model(input_ids=torch.zeros(_BATCH, _PAST, dtype=torch.int64), use_cache=True)
        layers = getattr(output.get("past_key_values"), "layers", ())
        plain = (DynamicLayer, DynamicSlidingWindowLayer)
        if not layers or any(type(layer) not in plain or layer.keys is None for layer in layers):
            raise SourceError(
                f"{name} does not keep just keys and values between steps: it has convolution, "
                "recurrent or compressed state, or no cache. A KV cache cannot serve it."
            )
        self.vocab = output.logits.shape[-1]
        self.past = {
            f"past_key_values.{index}.{part}": torch.zeros(_BATCH, heads, _PAST, size)
            for index, layer in enumerate(layers)
            for part, (_, heads, _, size) in (
                ("key", layer.keys.shape),
                ("value", layer.values.shape),
            )
        }

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ids, mask, positions, *past = inputs
        cache = DynamicCache()
        for index, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, index)
            # `update` joins them to an empty tensor, which would put a Concat in the graph.
            cache.layers[index].keys, cache.layers[index].values = keys, values
        output = self.model(
            input_ids=ids,
            attention_mask=mask,
            position_ids=positions,
            past_key_values=cache,
            use_cache=True,
        )
        return output.logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))

    @property
    def example(self) -> dict[str, torch.Tensor]:
        return {
            "input_ids": torch.zeros(_BATCH, _NEW, dtype=torch.int64),
            "attention_mask": torch.ones(_BATCH, _PAST + _NEW, dtype=torch.int64),
            "position_ids": torch.arange(_PAST, _PAST + _NEW).repeat(_BATCH, 1),
            **self.past,
        }

    @property
    def input_axes(self) -> dict[str, dict[int, str]]:
        return {
            "input_ids": {0: "batch", 1: "new"},
            "attention_mask": {0: "batch", 1: "total"},
            "position_ids": {0: "batch", 1: "new"},
            **{name: {0: "batch", 2: "past"} for name in self.past},
        }

    @property
    def output_names(self) -> list[str]:
        return ["logits", *(name.replace("past_key_values", "present") for name in self.past)]


class _WeightsAsInputs(torch.nn.Module):
    """Hides a module's weights from the exporter, which would copy them into one protobuf.

    They are passed as trailing inputs instead, and the tracer knows them by identity.
    """

    def __init__(self, decoder: CachedDecoder) -> None:
        super().__init__()
        self.call = decoder.forward
        self.count = len(decoder.input_axes)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.call(*inputs[: self.count])


def trace(decoder: CachedDecoder) -> ir.Model:
    """Exports with the TorchScript tracer. The graph's weights share the model's memory."""
    weights = dict(decoder.model.named_parameters()) | dict(decoder.model.named_buffers())
    inputs = decoder.example | weights
    buffer = io.BytesIO()
    torch.onnx.export(
        _WeightsAsInputs(decoder).eval(),
        tuple(inputs.values()),
        buffer,  # type: ignore[arg-type]
        input_names=list(inputs),
        output_names=decoder.output_names,
        dynamic_axes=decoder.input_axes,
        opset_version=OPSET,
        do_constant_folding=False,
        dynamo=False,
    )
    model = ir.from_proto(onnx.load_from_string(buffer.getvalue()))
    for value in [value for value in model.graph.inputs if value.name in weights]:
        model.graph.inputs.remove(value)
        _make_initializer(model.graph, value, weights[str(value.name)].detach())
    return _finish(model, decoder)


def trace_symbolically(decoder: CachedDecoder) -> ir.Model:
    """Exports with torch.export, which knows more operators and follows sizes symbolically."""
    shapes = [dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in decoder.input_axes.values()]
    program = torch.onnx.export(
        decoder.eval(),
        tuple(decoder.example.values()),
        input_names=list(decoder.input_axes),
        output_names=decoder.output_names,
        dynamic_shapes=(tuple(shapes),),
        opset_version=OPSET,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    return _finish(program.model, decoder)


def save(model: ir.Model, path: Path) -> None:
    """Writes the weights beside `path`, one at a time."""
    ir.save(model, path, external_data=f"{path.name}.data", size_threshold_bytes=1024)


def _make_initializer(graph: ir.Graph, value: ir.Value, weight: torch.Tensor) -> None:
    """Makes `value` a weight. One that is only ever transposed is stored transposed."""
    users = value.consumers()
    if weight.ndim == 2 and len(users) == 1 and users[0].op_type == "Transpose":
        transpose = users[0]
        weight = weight.permute(*transpose.attributes.get_ints("perm", (1, 0)))
        transpose.outputs[0].replace_all_uses_with(value)
        graph.remove(transpose, safe=True)
    assert value.dtype is not None
    value.shape = ir.Shape(weight.shape)
    value.const_value = ir.LazyTensor(
        partial(_contiguous, weight), value.dtype, value.shape, name=value.name
    )
    graph.register_initializer(value)


def _contiguous(weight: torch.Tensor) -> ir.Tensor:
    return ir.Tensor(weight.contiguous().numpy())


def _finish(model: ir.Model, decoder: CachedDecoder) -> ir.Model:
    """Names the dynamic axes, and drops the repeats that make up most of a traced graph."""
    passes.CommonSubexpressionEliminationPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None
    for value in model.graph.inputs:
        axes, sizes = decoder.input_axes[str(value.name)], decoder.example[str(value.name)].shape
        value.shape = ir.Shape([axes.get(axis, size) for axis, size in enumerate(sizes)])
    logits, *presents = model.graph.outputs
    logits.shape = ir.Shape(["batch", "new", decoder.vocab])
    for value, past in zip(presents, decoder.past.values(), strict=True):
        value.shape = ir.Shape(["batch", past.shape[1], "total", past.shape[3]])
    return model
