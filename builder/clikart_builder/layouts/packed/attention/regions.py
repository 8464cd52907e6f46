"""Bounds each layer's attention: from q, the new k and v and the past, to the second product."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from clikart_builder.decoder.detect import CachePath, cache_path, softmax_of
from clikart_builder.graph.edit import PRODUCTS, RESHAPERS, ancestors, follow, op, operand, reads
from clikart_builder.layouts.survey import NotPageable, Survey
from clikart_trt.bundle.signature import Input


@dataclass(frozen=True)
class Rows:
    """A tensor of one row per token and head, in whatever axis order the exporter chose."""

    value: ir.Value
    token_axis: int
    shape: tuple[int, ...]
    """With -1 tokens."""

    @property
    def width(self) -> int:
        return -math.prod(self.shape)

    @property
    def tokens_first(self) -> list[int]:
        """The permutation that brings the token axis to the front."""
        return [self.token_axis, *(a for a in range(len(self.shape)) if a != self.token_axis)]

    def from_packed(self, array: np.ndarray) -> np.ndarray:
        """`[T, heads, head_dim]` in this tensor's layout."""
        moved = array.reshape([self.shape[axis] for axis in self.tokens_first])
        return np.ascontiguousarray(np.moveaxis(moved, 0, self.token_axis))

    def by_head(self, size: int, padded: int = 0) -> ir.Value:
        """`[T, heads, size]`, with zeros after each head up to `padded`."""
        moved = op.Transpose(self.value, perm=self.tokens_first)
        heads = op.Reshape(moved, [-1, self.width // size, size])
        return op.Pad(heads, [0, 0, 0, 0, 0, padded - size]) if size < padded else heads

    def of(self, out: ir.Value, size: int, padded: int) -> ir.Value:
        """The first `size` of each head of `out` `[T, heads, padded]`, in this tensor's layout."""
        out = op.Slice(out, [0], [size], [2]) if size < padded else out
        shaped = op.Reshape(out, [self.shape[axis] for axis in self.tokens_first])
        return op.Transpose(shaped, perm=np.argsort(self.tokens_first).tolist())


@dataclass(frozen=True)
class Region:
    layer: int
    q: Rows
    k: Rows
    v: Rows
    out: Rows
    past: tuple[tuple[ir.Value, Input], ...]
    """The key input, then the value input."""
    scores: ir.Value
    softmax: ir.Node
    nodes: list[ir.Node]
    latent: bool
    """The key is both inputs end to end, and the value is the first."""

    @property
    def stored_dims(self) -> tuple[int, int]:
        return self.past[0][1].head_size, self.past[1][1].head_size

    @property
    def key_dim(self) -> int:
        return sum(self.stored_dims) if self.latent else self.stored_dims[0]

    @property
    def value_dim(self) -> int:
        return self.stored_dims[0 if self.latent else 1]


def find_regions(survey: Survey) -> list[list[Region]]:
    """For each layer of the cache, every attention that reads it, in the graph's order."""
    signature = survey.signature
    order = {node: index for index, node in enumerate(survey.model.graph)}
    regions = []
    for layer, pair in enumerate(signature.kv_pairs):
        key, value = (cache_path(survey.inputs[t.name], survey.from_tokens) for t in pair)
        assert key is not None and value is not None
        products = sorted({*key.products, *value.products}, key=order.__getitem__)
        if len(products) % 2:
            raise _unpaired(layer)
        pairs = zip(products[::2], products[1::2], strict=True)
        regions.append([_region(survey, layer, key, value, pair, *both) for both in pairs])
    return regions


def _unpaired(layer: int) -> NotPageable:
    return NotPageable(
        f"the cache of layer {layer} is read by more than a product of queries and keys, and one "
        "of its softmax and values"
    )


def _region(
    survey: Survey,
    layer: int,
    key: CachePath,
    value: CachePath,
    tensors: tuple[Input, Input],
    first: ir.Node,
    second: ir.Node,
) -> Region:
    """`first` makes the scores, and `second` weighs the values."""
    assert key.new is not None and value.new is not None
    latent = second in key.products
    query, weights = _other_operand(first, key), _other_operand(second, key if latent else value)
    softmax, scores = softmax_of(weights, survey.from_tokens), first.outputs[0]
    if softmax is None or first not in key.products or (first in value.products) != latent:
        raise _unpaired(layer)

    def rows(start: ir.Value, what: str, *, forward: bool = False) -> Rows:
        return rows_at(survey, start, f"{what} of layer {layer}", forward=forward)

    q = rows(unscaled(survey, query), "query")
    k, v = rows(key.new, "new key"), rows(value.new, "new value")
    out = rows(_normalized(second, scores), "attention output", forward=True)
    given = {q.value, k.value, v.value, key.past, value.past}
    inside = ancestors([out.value], lambda v: v in given or v not in survey.data)
    leaves = {v for node in inside for v in reads(node) if v.is_graph_input() and v in survey.data}
    if leaves - given:
        raise NotPageable(
            f"the attention of layer {layer} reads more than its q, k and v, such as a bias on "
            "the scores that the model computes from the tokens"
        )
    past = ((key.past, tensors[0]), (value.past, tensors[1]))
    return Region(layer, q, k, v, out, past, scores, softmax, inside, latent)


def _other_operand(product: ir.Node, path: CachePath) -> ir.Value:
    return next(value for value in reads(product) if value not in path.reached)


def rows_at(survey: Survey, start: ir.Value, what: str, *, forward: bool = False) -> Rows:
    """`start`, or the nearest reshaping of it that has an axis of tokens."""
    found: ir.Value | None = start
    while found is not None and (axis := survey.token_axis(found)) is None:
        found = _reshaped(found) if forward else _before_reshape(found)
    if found is None or axis is None or (shape := survey.open_shape(found)) is None:
        raise NotPageable(f"the {what} has no axis of tokens")
    return Rows(found, axis, tuple(shape))


def _normalized(product: ir.Node, scores: ir.Value) -> ir.Value:
    """The product's result, past any factor from the scores: a late softmax sum, or a sink's."""
    out = product.outputs[0]
    factors = {node for node, _ in follow(scores, lambda node: node.op_type not in PRODUCTS)}
    for node, _ in follow(out, lambda node: node.op_type in RESHAPERS | {"Cast"}):
        if node.op_type in ("Mul", "Div") and node in factors:
            return node.outputs[0]
    return out


def unscaled(survey: Survey, q: ir.Value) -> ir.Value:
    """Takes constant factors of q into the region, so that they end up in the op's scale."""
    while (node := q.producer()) and node.op_type in ("Mul", "Div"):
        factor = operand(node, 1)
        if factor in survey.data or {math.prod(shape) for shape in survey.shapes(factor)} != {1}:
            break
        if len({array.item() for array in survey.contents(factor)}) > 1:
            break
        q = operand(node, 0)
    return q


def _before_reshape(value: ir.Value) -> ir.Value | None:
    node = value.producer()
    return operand(node, 0) if node and node.op_type in RESHAPERS else None


def _reshaped(value: ir.Value) -> ir.Value | None:
    users = [node for node, _ in follow(value, lambda _: False)]
    return users[0].outputs[0] if len(users) == 1 and users[0].op_type in RESHAPERS else None
