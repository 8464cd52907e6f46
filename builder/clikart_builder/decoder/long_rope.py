"""LongRoPE for the whole context: the long factors at every position."""

import dataclasses

import numpy as np
import onnx_ir as ir

from clikart_builder.decoder.load import Decoder
from clikart_builder.graph.edit import constant, operand, replace, tidy
from clikart_builder.graph.trace import StepSize, Tracer
from clikart_plugins.errors import ClikartError

_PAST_ANY_SWITCH = 1 << 18


def with_long_rope(decoder: Decoder) -> Decoder:
    """The decoder as it is once its longest sequence has passed the switch."""
    switches = _switches(decoder)
    if not switches:
        raise ClikartError(
            "`--long-rope` needs a model that chooses between two sets of rotary factors by the "
            "sequence's length, and this one has only one. Leave it out, or, if an exporter kept "
            "just one set, give the Hugging Face model."
        )
    model, original = (_pinned(graph, switches) for graph in (decoder.model, decoder.original))
    return dataclasses.replace(decoder, model=model, original=original, long_rope=True)


def _switches(decoder: Decoder) -> dict[str | None, np.ndarray]:
    """By name, the flags that pick a table of floats by the length, with their late values."""
    tracer, signature = Tracer(decoder.model), decoder.signature
    last = (signature.capacity or _PAST_ANY_SWITCH) - 1
    short, long = (tracer.step(signature, StepSize(1, past)) for past in (1, last))
    found = {}
    for node in (node for node in decoder.model.graph if node.op_type in ("If", "Where")):
        flag, table = operand(node, 0), node.outputs[0]
        if table in short.data or not (table.dtype and table.dtype.is_floating_point()):
            continue
        # A mask is no such table: its flags grow with the sequence.
        if np.prod(long.shape(flag)) == 1 and short.read(flag) != long.read(flag):
            found[flag.name] = long.read(flag)
    return found


def _pinned(model: ir.Model, values: dict[str | None, np.ndarray]) -> ir.Model:
    model = tidy(model)
    for value in [value for node in model.graph for value in node.outputs if value.name in values]:
        replace(value, constant(values[value.name]))
    return tidy(model)
