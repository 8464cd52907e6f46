"""Gives the packed graph its types and shapes, and gathers the wanted tokens."""

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import ancestors, name_of, op, operand, reads, replace, tidy
from clikart_builder.graph.trace import Trace, TraceError, Tracer
from clikart_builder.layouts.survey import NotPageable
from clikart_plugins.ops.base import DOMAIN
from clikart_trt.bundle import program as packed

_SIZES = ({packed.TOKENS: 3, packed.ROWS: 2}, {packed.TOKENS: 7, packed.ROWS: 5})


def finish(model: ir.Model, first_on_rows: int) -> ir.Model:
    """Consumes a packed graph that still returns the outputs of every token."""
    traces = annotate(model)
    _gather_rows(model, first_on_rows)
    _drop_no_ops(model, traces)
    model = tidy(model)
    annotate(model)
    return model


def op_nodes(model: ir.Model) -> list[ir.Node]:
    """In the order of the model's ops, which for parallel branches need not be the graph's."""
    nodes = (node for node in model.graph if node.domain == DOMAIN)
    return sorted(nodes, key=lambda node: node.attributes["layer"].as_int())


def token_axis(value: ir.Value) -> int | None:
    """The one axis of a finished graph's value that counts tokens or rows."""
    dynamic = [axis for axis, dim in enumerate(value.shape or ()) if not isinstance(dim, int)]
    named = value.shape and len(dynamic) == 1 and not value.shape.is_unknown_dim(dynamic[0])
    return dynamic[0] if named else None


def annotate(model: ir.Model) -> list[Trace]:
    """Gives every value its type and shape."""
    tracer, traces = Tracer(model), []
    for sizes in _SIZES:
        tokens, rows = (np.arange(sizes[d], dtype=np.int32) for d in (packed.TOKENS, packed.ROWS))
        feeds = {packed.POSITION_IDS: tokens, packed.LOGIT_ROWS: rows}
        shapes = {
            name_of(v): tuple(d if isinstance(d, int) else sizes[str(d)] for d in v.shape or ())
            for v in model.graph.inputs
        }
        try:
            traces.append(Trace(tracer, shapes, feeds).run())
        except TraceError as error:
            raise NotPageable(f"its shapes do not hold for packed tokens. {error}") from error
    names = {tuple(sizes[name] for sizes in _SIZES): name for name in _SIZES[0]}
    for value, shape in traces[0].shapes.items():
        pairs = zip(shape, traces[1].shapes[value], strict=True)
        value.shape = ir.Shape([a if a == b else names.get((a, b)) for a, b in pairs])
    return traces


def _gather_rows(model: ir.Model, first_on_rows: int) -> None:
    """After the last op with a state no token sees another, so the rest runs on the wanted rows."""
    rows = next(value for value in model.graph.inputs if value.name == packed.LOGIT_ROWS)
    head = set(ancestors(v for node in op_nodes(model)[:first_on_rows] for v in node.outputs))
    gathered: dict[ir.Value, ir.Value] = {}
    for node in [node for node in model.graph if node not in head]:
        for value in reads(node):
            source = value.producer()
            if (
                (source in head or value.is_graph_input())
                and value.shape
                and value.shape.is_dynamic()
            ):
                if (axis := token_axis(value)) is None:
                    raise NotPageable(f"{value.name!r} {value.shape} has no axis of tokens")
                gathered.setdefault(value, op.Gather(value, rows, axis=axis))
        for slot, read in enumerate(node.inputs):
            if read in gathered:
                node.replace_input_with(slot, gathered[read])


def _drop_no_ops(model: ir.Model, traces: list[Trace]) -> None:
    """Each node costs a call on the CPU, and exporters leave many that do nothing."""

    def shapes(value: ir.Value) -> list | None:
        return [trace.shape(value) for trace in traces] if value in traces[0].shapes else None

    for node in model.graph:
        output, source = node.outputs[0], operand(node, 0)
        if node.op_type == "Concat":
            kept = [value for value in reads(node) if 0 not in (value.shape or ())] or [source]
            node.resize_inputs(len(kept))
            for slot, value in enumerate(kept):
                node.replace_input_with(slot, value)
        elif (
            node.op_type in ("Cast", "Expand", "Identity", "Reshape")
            and source.dtype == output.dtype
            and shapes(source) == shapes(output)
            and not output.is_graph_output()
            and all(user.domain != DOMAIN for user in output.consumers())
        ):
            replace(output, source)
