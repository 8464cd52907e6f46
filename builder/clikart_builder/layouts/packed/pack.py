"""Turns a decoder into the packed graph: our ops between dense layers, and tokens end to end."""

from dataclasses import dataclass

import onnx_ir as ir

from clikart_builder.decoder.load import Decoder
from clikart_builder.graph.edit import FLOAT, INT32, extract, make_node, op, tidy
from clikart_builder.layouts.packed.attention.matcher import match_attention
from clikart_builder.layouts.packed.controls import detach
from clikart_builder.layouts.packed.finish import finish
from clikart_builder.layouts.packed.match import Match
from clikart_builder.layouts.survey import Survey
from clikart_plugins.ops import AnyOp
from clikart_plugins.ops.base import DOMAIN
from clikart_trt.bundle.program import LOGITS, PACKED_INPUTS, OpCall

MATCHERS = (match_attention,)


@dataclass(frozen=True)
class Packed:
    model: ir.Model
    """float32. Its names are those of `clikart_trt.bundle.program`, and every value has a shape."""
    ops: tuple[AnyOp, ...]


def pack(decoder: Decoder, max_seq_len: int) -> Packed:
    """Reads no weights. What it proves holds for sequences up to `max_seq_len`."""
    survey = Survey(tidy(decoder.model), decoder.signature, max_seq_len)
    order = {value: at for at, node in enumerate(survey.model.graph) for value in node.outputs}
    matches = [match for matcher in MATCHERS for match in matcher(survey, max_seq_len)]
    matches.sort(key=lambda match: order[match.replaces])

    ids, positions, rows = (ir.val(name, INT32, dims) for name, dims in PACKED_INPUTS.items())
    source = next(v for v in survey.model.graph.outputs if v.name == decoder.signature.logits)
    logits = _named(op.Reshape(source, [-1, decoder.signature.vocab]), LOGITS)
    substitutes = {match.replaces: _call(index, match) for index, match in enumerate(matches)}
    shaped = op.Reshape(ids, survey.open_shape(survey.ids))
    substitutes[survey.ids] = op.Cast(shaped, to=survey.ids.dtype)
    detach(survey, logits, positions, substitutes)
    model = extract([ids, positions, rows], [logits], survey.model.opset_imports)
    return Packed(finish(model), tuple(match.op for match in matches))


def _call(index: int, match: Match) -> ir.Value:
    call = OpCall.of(index, match.op)
    inputs = map(_named, match.inputs, call.inputs)
    count = len(call.outputs)
    node = make_node(match.op.op_type, *inputs, outputs=count, domain=DOMAIN, layer=index)
    return match.result(*map(_named, node.outputs, call.outputs))


def _named(value: ir.Value, name: str) -> ir.Value:
    value.name, value.dtype = name, FLOAT
    return value
