"""Makes a 16-bit graph run on onnxruntime's CPU, which has few 16-bit kernels."""

import onnx_ir as ir

from clikart_builder.decoder.normalize import widen
from clikart_builder.graph.edit import FLOAT, SHAPE_READERS, attribute, op, reads, tidy
from clikart_builder.precision.convert import CACHE_MOVERS, NARROW
from clikart_builder.precision.quantized.simulate import simulate_quantizing
from clikart_plugins.ops.base import DOMAIN

# Their outputs are integers or booleans, whatever they read.
_NOT_FLOAT = SHAPE_READERS | {"ArgMax", "ArgMin", "IsInf", "IsNaN", "NonZero"}
_NOT_FLOAT |= {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}


def with_rounding(model: ir.Model) -> ir.Model:
    """A float32 copy, in which each 16-bit value is rounded as its type would round it.

    So a node computes in float32 and rounds its result once, as a product with float32 sums does.
    The graph's and the ops' inputs and outputs keep their names, and values their shapes.
    Weights are widened when they are read.
    """
    model = tidy(model)
    simulate_quantizing(model)
    model = tidy(model)
    graph = model.graph
    narrow = _narrow_values(graph)
    known = [(v, v.dtype, v.shape) for node in graph for v in node.outputs]
    widen(model)
    for value, dtype, shape in known:
        if dtype is not None:
            value.type, value.shape = ir.TensorType(FLOAT if dtype in NARROW else dtype), shape
    for value, dtype in narrow.items():
        node = value.producer()
        only_moved = node is not None and node.op_type in CACHE_MOVERS - {"Cast"}
        if value.const_value is None and not only_moved:
            _round(value, dtype, keep_name=node is None or node.domain == DOMAIN)
    return tidy(model)


def _narrow_values(graph: ir.Graph) -> dict[ir.Value, ir.DataType]:
    """A value with no declared type has the one that its node asks for, or else reads."""
    given = (*graph.inputs, *graph.initializers.values())
    narrow = {value: value.dtype for value in given if value.dtype in NARROW}
    for node in graph:
        read = (narrow[v] for v in reads(node) if v in narrow and node.op_type not in _NOT_FLOAT)
        made = attribute(node, "to") or attribute(node, "output_dtype") or next(read, None)
        for value in node.outputs:
            if (dtype := value.dtype or made) in NARROW:
                narrow[value] = ir.DataType(dtype)
    return narrow


def _round(value: ir.Value, dtype: ir.DataType, *, keep_name: bool) -> None:
    readers = [(node, slot) for node, slot in value.uses() if node.op_type not in SHAPE_READERS]
    short = op.Cast(value, to=dtype)
    rounded = op.Cast(short, to=FLOAT)
    short.name, rounded.name = f"{value.name}.narrow", f"{value.name}.rounded"
    short.dtype, rounded.dtype = dtype, FLOAT
    short.shape = rounded.shape = value.shape
    for node, slot in readers:
        node.replace_input_with(slot, rounded)
    if not keep_name:
        rounded.name, value.name = value.name, f"{value.name}.exact"
        if value.is_graph_output():
            assert value.graph is not None
            value.graph.outputs[value.graph.outputs.index(value)] = rounded
