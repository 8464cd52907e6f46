"""Runs the products in 16 bits, and leaves everything between them in float32.

So norms, rotary angles and the residual stream never round or overflow, and TensorRT fuses the
casts into their neighbours. Each product is float16, the finer type, unless its measured range
comes near float16's limit.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from clikart_builder.decoder.routers import router_products
from clikart_builder.graph.edit import (
    FLOAT,
    MOVERS,
    PRODUCTS,
    SHAPE_READERS,
    attribute,
    constant,
    dependents,
    op,
    operand,
    reads,
    replace,
    tidy,
)
from clikart_builder.graph.trace import describe
from clikart_builder.graph.weights import Retyped
from clikart_builder.options import DType
from clikart_plugins.errors import ClikartError
from clikart_plugins.ops import OP_TYPES
from clikart_plugins.ops.base import DOMAIN

FLOAT16, BFLOAT16 = ir.DataType.FLOAT16, ir.DataType.BFLOAT16
NARROW = (FLOAT16, BFLOAT16)
_FLOAT16_MAX = 65504.0
# Ranges are measured on a few hundred tokens. Outliers sit in the same few layers for any text
# and vary by a small factor, so a product within 16x of the limit counts as out of range.
_FLOAT16_SAFE = _FLOAT16_MAX / 16
CACHE_MOVERS = MOVERS | {"ScatterElements", "ScatterND", "TensorScatter"}


@dataclass(frozen=True)
class Converted:
    model: ir.Model
    dtype: str
    """The coarsest type among the products."""
    attention_dtype: str


def convert(
    model: ir.Model,
    ranges: Mapping[str, float],
    dtype: DType,
    tokens: str,
    cache: Iterable[str] = (),
) -> Converted:
    """A converted copy of a float32 graph whose values have types.

    `ranges` has each value's largest magnitude, and `tokens` names the token ids. `cache` names
    the KV inputs and outputs of a concat graph, which take the attention's type.
    """
    model = tidy(model)
    graph, cache = model.graph, set(cache)
    ends = [value for value in (*graph.inputs, *graph.outputs) if value.name in cache]
    data = dependents(graph, [v for v in graph.inputs if v.name == tokens], shapes=False)

    def choose(values: Iterable[ir.Value], what: str) -> ir.DataType:
        largest = max((ranges.get(value.name or "", 0.0) for value in values), default=0.0)
        if dtype == "float16" and largest > _FLOAT16_MAX:
            raise ClikartError(
                f"{what} reaches {largest:,.0f}, beyond float16. Use `--dtype auto` or bfloat16."
            )
        if dtype in ("float16", "bfloat16"):
            return ir.DataType[dtype.upper()]
        return FLOAT16 if largest < _FLOAT16_SAFE else BFLOAT16

    calls = [node for node in graph if node.domain == DOMAIN]
    attention = choose(
        [*ends, *(v for n in calls for v in (*reads(n), *n.outputs))],
        "The range in attention, the experts or a recurrent layer",
    )
    if dtype != "float16" and any(OP_TYPES[n.op_type].grows(n.attributes.get_int) for n in calls):
        attention = BFLOAT16
    if dtype == "float32" and not calls:
        return Converted(model, dtype, dtype)

    routers = router_products(graph)
    products = {
        node: choose([*reads(node), *node.outputs], f"The range of {describe(node)}")
        for node in graph
        if dtype != "float32" and is_narrowed(node, data) and node not in routers
    }
    narrower = _Narrower()
    for value in graph.inputs:
        if value.name in cache:
            narrower.retype(value, attention, cache=True)
    for node in list(graph):
        if node.domain == DOMAIN:
            narrower.run_in(node, attention)
        elif node in products:
            narrower.run_in(node, products[node])
        elif node.op_type in CACHE_MOVERS and any(map(narrower.is_cache, reads(node))):
            narrower.run_in(node, attention, cache=True)
    for index, value in enumerate(graph.outputs):
        if value.name in cache:
            graph.outputs[index] = narrower.take_name(value, attention)
    used = set(products.values())
    coarsest = "bfloat16" if BFLOAT16 in used else "float16" if used else "float32"
    return Converted(tidy(model), coarsest, attention.name.lower())


def sum_in_float32(model: ir.Model) -> ir.Model:
    """Asks TensorRT for float32 sums in each 16-bit product. Call it after any pass that adds one.

    There is no flag for that. TensorRT takes a float32 product between casts from and to 16 bits
    as one 16-bit kernel with float32 sums. Without the cast back it would widen the weights.
    """
    model = tidy(model)
    for node in model.graph:
        result = node.outputs[0]
        if node.op_type in PRODUCTS and result.dtype in NARROW:
            summed = _summed(node, result.dtype)
            summed.name, summed.type, summed.shape = result.name, result.type, result.shape
            replace(result, summed)
    return tidy(model)


def _summed(node: ir.Node, dtype: ir.DataType) -> ir.Value:
    """TensorRT widens the weights after all if two products share a cast, or if anything lies
    between a product and its casts, as a Gemm's factors and bias would."""

    def scaled(value: ir.Value, name: str) -> ir.Value:
        factor = attribute(node, name, 1.0)
        return value if factor == 1 else op.Mul(value, np.array(factor, dtype.numpy()))

    operands = reads(node)
    bias = operands.pop() if node.op_type == "Gemm" and len(operands) == 3 else None
    operands[0] = scaled(operands[0], "alpha")
    kept = [a for a in node.attributes.values() if a.name not in ("alpha", "beta")]
    product = ir.Node("", node.op_type, [op.Cast(value, to=FLOAT) for value in operands], kept)
    result = op.Cast(product.outputs[0], to=dtype)
    return result if bias is None else op.Add(result, scaled(bias, "beta"))


def is_narrowed(node: ir.Node, data: set[ir.Value]) -> bool:
    """A product or an embedding, of values that come from the tokens (`data`)."""
    embeds = node.op_type == "Gather" and operand(node, 0) not in data
    output = node.outputs[0]
    return (embeds or node.op_type in PRODUCTS) and output in data and output.dtype == FLOAT


class _Narrower:
    """Keeps a float32 form of each value for its other readers. Forms that no one reads die."""

    def __init__(self) -> None:
        self._forms: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
        self._cache: set[ir.Value] = set()

    def is_cache(self, value: ir.Value) -> bool:
        return value in self._cache

    def narrow(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Weights are converted themselves, under any Transpose."""
        if (value, dtype) not in self._forms:
            node = value.producer()
            if value.const_value is not None:
                form = constant(Retyped(value.const_value, dtype))
            elif node and node.op_type == "Transpose" and operand(node, 0).const_value is not None:
                weight, kept = self.narrow(operand(node, 0), dtype), node.attributes.values()
                form = ir.Node("", node.op_type, [weight], list(kept)).outputs[0]
            else:
                form = op.Cast(value, to=dtype)
            form.dtype, form.shape = dtype, value.shape
            self._forms[value, dtype] = form
        return self._forms[value, dtype]

    def retype(self, value: ir.Value, dtype: ir.DataType, *, cache: bool) -> None:
        """Makes `value` narrow, and gives its readers a float32 form."""
        readers = [(n, slot) for n, slot in value.uses() if n.op_type not in SHAPE_READERS]
        wide = op.Cast(value, to=FLOAT)
        wide.dtype, wide.shape, value.type = FLOAT, value.shape, ir.TensorType(dtype)
        for node, slot in readers:
            node.replace_input_with(slot, wide)
        self._forms[wide, dtype] = value
        if cache:
            self._cache.add(wide)
        if value.is_graph_output() or any(node.domain == DOMAIN for node, _ in readers):
            wide.name, value.name = value.name, "narrow"
        if value.is_graph_output():
            assert value.graph is not None
            value.graph.outputs[value.graph.outputs.index(value)] = wide

    def run_in(self, node: ir.Node, dtype: ir.DataType, *, cache: bool = False) -> None:
        kind = OP_TYPES[node.op_type] if node.domain == DOMAIN else None
        for slot, value in enumerate(node.inputs):
            wide = kind and kind.inputs[slot] in kind.wide
            if value is not None and value.dtype == FLOAT and not wide:
                node.replace_input_with(slot, self.narrow(value, dtype))
                if node.domain == DOMAIN:  # backends bind the op's inputs by name
                    self.take_name(value, dtype)
        if node.op_type == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", dtype)
        for output in node.outputs:
            self.retype(output, dtype, cache=cache)

    def take_name(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        form = self.narrow(value, dtype)
        form.name, value.name = value.name, "wide"
        return form
