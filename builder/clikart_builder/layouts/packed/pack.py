"""Turns a decoder into the packed graph: our ops between dense layers, and tokens end to end."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from clikart_builder.decoder.load import Decoder
from clikart_builder.graph.edit import FLOAT, INT32, extract, make_node, op, tidy
from clikart_builder.layouts.packed.attention.cross import match_cross_attention
from clikart_builder.layouts.packed.attention.matcher import match_attention
from clikart_builder.layouts.packed.controls import detach
from clikart_builder.layouts.packed.experts.matcher import match_experts
from clikart_builder.layouts.packed.finish import finish
from clikart_builder.layouts.packed.match import Match, ReadWeights
from clikart_builder.layouts.packed.recurrent import match_recurrent
from clikart_builder.layouts.survey import Survey
from clikart_plugins.ops import AnyOp, SharedAttention
from clikart_plugins.ops.base import DOMAIN, first_on_rows
from clikart_plugins.tensorrt.host import plugin_fields
from clikart_trt.bundle.program import EMBEDDINGS, INPUT_IDS, POSITION_IDS, Interface, OpCall

MATCHERS = (match_attention, match_experts, match_recurrent)
_TYPES = {"int32": INT32, "float32": FLOAT}


@dataclass(frozen=True)
class Packed:
    model: ir.Model
    """float32. Its names are those of `clikart_trt.bundle.program`, and every value has a shape."""
    ops: tuple[AnyOp, ...]
    weights: Mapping[int, ReadWeights] = field(default_factory=dict)
    """Of the ops that own some, by index."""
    decoder: Decoder | None = None
    """What gives cross-attention its keys, when the graph is run in a build."""


def pack(decoder: Decoder, max_seq_len: int) -> Packed:
    """Reads no weights. What it proves holds for sequences up to `max_seq_len`."""
    survey = Survey(tidy(decoder.model), decoder.signature, max_seq_len)
    order = {value: at for at, node in enumerate(survey.model.graph) for value in node.outputs}
    matches = [match for matcher in MATCHERS for match in matcher(survey, max_seq_len)]
    matches += match_cross_attention(survey, decoder.encoder_len)
    matches.sort(key=lambda match: order[match.replaces])
    index_of = {match.replaces: index for index, match in enumerate(matches)}
    for index, match in enumerate(matches):
        if isinstance(match.op, SharedAttention) and match.source is not None:
            matches[index] = match._replace(op=replace(match.op, source=index_of[match.source]))

    signature, interface = decoder.signature, Interface.of(decoder.signature)
    inputs = {t.name: ir.val(t.name, _TYPES[t.dtype], t.dims) for t in interface.inputs}
    sources = {value.name: value for value in survey.model.graph.outputs}
    outputs = [
        _named(op.Reshape(sources[tensor.name], [-1, *tensor.shape]), declared.name)
        for tensor, declared in zip(signature.outputs, interface.outputs, strict=True)
    ]
    substitutes = {match.replaces: _call(index, match) for index, match in enumerate(matches)}
    for tensor in signature.having("ids", "embeddings"):
        source, packed = (
            survey.inputs[tensor.name],
            INPUT_IDS if tensor.role == "ids" else EMBEDDINGS,
        )
        shaped = op.Reshape(inputs[packed], survey.open_shape(source))
        substitutes[source] = op.Cast(shaped, to=source.dtype)
    detach(survey, outputs, inputs[POSITION_IDS], substitutes)
    model = extract(list(inputs.values()), outputs, survey.model.opset_imports)
    ops = tuple(match.op for match in matches)
    weights = {index: match.weights for index, match in enumerate(matches) if match.weights}
    return Packed(finish(model, first_on_rows(ops)), ops, weights, decoder)


def _call(index: int, match: Match) -> ir.Value:
    call = OpCall.of(index, match.op)
    types = (INT32 if name in match.op.integers else FLOAT for name in match.op.inputs)
    inputs = map(_named, match.inputs, call.inputs, types)
    fields = {name: value.tolist() for name, value in plugin_fields(index, match.op).items()}
    count = len(call.outputs)
    node = make_node(match.op.op_type, *inputs, outputs=count, domain=DOMAIN, **fields)
    return match.result(*map(_named, node.outputs, call.outputs))


def _named(value: ir.Value, name: str, dtype: ir.DataType = FLOAT) -> ir.Value:
    value.name, value.dtype = name, dtype
    return value
