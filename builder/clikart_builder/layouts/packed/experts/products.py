"""Finds each product with matrices that are gathered by a token's choices."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import MOVERS, SHAPE_READERS, attribute, operand, reads
from clikart_builder.layouts.packed.experts.stacks import (
    KEEP_ORDER,
    Stack,
    stack_of,
    swaps_last_axes,
)
from clikart_builder.layouts.packed.subgraph import Subgraph
from clikart_builder.layouts.survey import Survey
from clikart_plugins.ops.experts.params import Matrices


@dataclass(frozen=True, eq=False)
class Product:
    """ONNX's GroupedMatMul. Its values have any shapes, and list their elements as these would."""

    x: ir.Value
    """`[T, top_k, columns]` if `per_choice`, or else `[T, columns]`."""
    per_choice: bool
    choices: ir.Value
    """`[T, top_k]`."""
    top_k: int
    weights: Stack
    """`[experts, rows, columns]`."""
    bias: Stack | None
    out: ir.Value
    """`[T, top_k, rows]`."""

    @property
    def matrices(self) -> Matrices:
        return replace(self.weights.matrices, bias=self.bias is not None)

    @property
    def order(self) -> np.ndarray | None:
        """`[experts, columns]`, as are `input_factors`."""
        return self.weights.for_inputs("order", np.arange(self.matrices.columns, dtype=np.int32))

    @property
    def input_factors(self) -> np.ndarray | None:
        return self.weights.for_inputs("input_factors", np.ones(self.matrices.columns, np.float32))

    @property
    def arranges_input(self) -> bool:
        return self.order is not None or self.input_factors is not None


def find_products(survey: Survey) -> list[Product]:
    """Each after those that it reads."""
    found = filter(None, (_product(survey, node) for node in survey.model.graph))
    made = {each.out.producer(): each for each in found}
    ordered = (made[node] for node in survey.model.graph if node in made)
    return [_with_input_once(survey, _with_bias(survey, each)) for each in ordered]


def origin(value: ir.Value) -> ir.Value:
    """The first value that lists the same elements."""
    while (node := value.producer()) is not None and node.op_type in KEEP_ORDER:
        value = operand(node, 0)
    return value


def _looked_up(survey: Survey, node: ir.Node | None, rank: int) -> Stack | None:
    """The table of `rank` axes from which `node` takes the entries that the tokens choose."""
    if node is None or node.op_type != "Gather" or attribute(node, "axis", 0) != 0:
        return None
    table, shape = operand(node, 0), survey.traces[0].shape
    if operand(node, 1) not in survey.data or len(shape(table)) != rank:
        return None
    return stack_of(table, shape)


def _only_reader(value: ir.Value) -> ir.Node | None:
    readers = [use.node for use in value.uses() if use.node.op_type not in SHAPE_READERS]
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def _per_token(survey: Survey, value: ir.Value) -> int | None:
    """The number of its elements for each token."""
    sizes = zip(survey.shapes(value), survey.steps, strict=True)
    found = {divmod(math.prod(shape), step.tokens) for shape, step in sizes}
    count, rest = found.pop()
    return None if found or rest else count


def _product(survey: Survey, gather: ir.Node) -> Product | None:
    if (weights := _looked_up(survey, gather, 3)) is None:
        return None
    shape, choices, picked = survey.traces[-1].shape, operand(gather, 1), gather.outputs[0]
    node = _only_reader(picked)
    while node and node.op_type == "Transpose" and swaps_last_axes(node, len(shape(picked))):
        weights, picked = weights.flipped(), node.outputs[0]
        node = _only_reader(picked)
    if node is None or node.op_type != "MatMul" or not (top_k := _per_token(survey, choices)):
        return None
    on_the_right = operand(node, 1) is picked
    x, out = operand(node, 1 - on_the_right), node.outputs[0]
    weights = weights.flipped() if on_the_right else weights
    matrices, lead = weights.matrices, shape(x)[:-2]
    per_choice = lead == shape(choices)
    if not per_choice and (lead, shape(choices)[-1]) != ((*shape(choices)[:-1], 1), top_k):
        return None
    if _per_token(survey, out) != top_k * matrices.rows or survey.open_shape(out) is None:
        return None
    return Product(x, per_choice, choices, top_k, weights, None, out)


def _with_bias(survey: Survey, product: Product) -> Product:
    value, shape = product.out, survey.traces[-1].shape
    while (node := _only_reader(value)) is not None and node.op_type in KEEP_ORDER:
        value = node.outputs[0]
    if node is None or node.op_type != "Add" or survey.open_shape(value) is None:
        return product
    added = next(each for each in reads(node) if each is not value)
    gather = origin(added).producer()
    bias = _looked_up(survey, gather, 2)
    if gather is None or bias is None or origin(operand(gather, 1)) is not origin(product.choices):
        return product
    wanted = (product.weights.shape[0], product.matrices.rows)
    if shape(added) != shape(value) or shape(operand(gather, 0)) != wanted:
        return product
    return replace(product, bias=bias, out=node.outputs[0])


def _with_input_once(survey: Survey, product: Product) -> Product:
    """Exporters repeat each token for its choices. The op reads it where it is."""
    source, columns = product.x, product.matrices.columns
    while product.per_choice and _per_token(survey, source) != columns:
        node = source.producer()
        if node is None or node.op_type not in MOVERS or survey.data & {*reads(node)[1:]}:
            return product
        source = operand(node, 0)
    if source is not product.x:
        step = survey.steps[1]
        given = np.arange(step.tokens * columns, dtype=np.float32).reshape(-1, 1, columns)
        feeds = {source: given.reshape(survey.trace(step).shape(source))}
        (repeated,) = Subgraph(survey, [source], [product.x])(step, feeds)
        if (repeated.reshape(-1, product.top_k, columns) != given).any():
            return product
    return replace(product, x=source, per_choice=False)
