"""The experts' matcher.

Any grouped product is an op. One that feeds another through an activation that the op has joins it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import permutations

import onnx_ir as ir
import torch

from clikart_builder.graph.edit import INT32, SHAPE_READERS, ancestors, op, reads
from clikart_builder.layouts.packed.experts.activation import measure
from clikart_builder.layouts.packed.experts.products import Product, find_products, origin
from clikart_builder.layouts.packed.experts.stacks import Stack
from clikart_builder.layouts.packed.match import Match
from clikart_builder.layouts.survey import Survey
from clikart_plugins.ops.experts.params import ExpertsParams


@dataclass(frozen=True)
class ExpertWeights:
    """Reads an op's weights. Both fields go by the names of `ExpertsParams.matrices`."""

    matrices: Mapping[str, Stack]
    biases: Mapping[str, Stack]

    def __call__(self) -> dict[str, torch.Tensor]:
        found = {f"{name}.bias": bias.floats().float() for name, bias in self.biases.items()}
        for name, stack in self.matrices.items():
            found |= {f"{name}.{part}": tensor for part, tensor in stack.read().items()}
        return found


def match_experts(survey: Survey, max_seq_len: int) -> list[Match]:
    left = {product.out: product for product in find_products(survey)}
    matches = []
    while left:
        _, last = left.popitem()
        params, products = _joined(survey, last, left) or (_alone(last), {"up": last})
        for product in products.values():
            left.pop(product.out, None)
        matches.append(_match(survey, params, products))
    return matches


def _alone(product: Product) -> ExpertsParams:
    return ExpertsParams(
        experts=product.weights.shape[0],
        top_k=product.top_k,
        up=product.matrices,
        input_per_choice=product.per_choice or product.arranges_input,
    )


def _joined(
    survey: Survey, down: Product, earlier: Mapping[ir.Value, Product]
) -> tuple[ExpertsParams, dict[str, Product]] | None:
    same = {v: p for v, p in earlier.items() if origin(p.choices) is origin(down.choices)}
    if not same:
        return None
    between = ancestors([down.x], lambda value: value in same or value not in survey.data)
    inside = {down.x, *(value for node in between for value in reads(node))}
    first = [product for value, product in same.items() if value in inside]
    if not first or any(v.is_graph_input() and v in survey.data for v in inside):
        return None
    # What the first products make must go nowhere but to the last.
    allowed = {*between, *ancestors([down.out], lambda value: value is down.x)}
    for value in (*(p.out for p in first), *(v for node in between for v in node.outputs)):
        if any(n not in allowed and n.op_type not in SHAPE_READERS for n in value.consumers()):
            return None
    if len({(_alone(product), origin(product.x)) for product in first}) > 1 or len(first) > 2:
        return None
    # The graph arranges an input, so it must pass there, and serve one product.
    if any(product.arranges_input for product in (down, *(first if first[1:] else ()))):
        return None
    params = replace(_alone(first[0]), down=down.matrices)
    for order in permutations(first) if down.weights.shape[0] == params.experts else ():
        if found := measure(survey, order, down, params):
            return found, dict(zip(found.matrices, (*order, down), strict=True))
    return None


def _match(survey: Survey, params: ExpertsParams, products: dict[str, Product]) -> Match:
    up, replaces = products["up"], products.get("down", products["up"]).out
    choices = op.Cast(op.Reshape(up.choices, [-1, up.top_k]), to=INT32)
    x = op.Reshape(up.x, [-1, *[up.top_k] * up.per_choice, params.up.columns])
    if up.arranges_input and not up.per_choice:
        x = op.Expand(op.Unsqueeze(x, [1]), [1, up.top_k, 1])
    if (factors := up.input_factors) is not None:
        x = op.Mul(x, op.Gather(factors, choices))
    if (order := up.order) is not None:
        x = op.GatherElements(x, op.Gather(order, choices), axis=2)
    weights = ExpertWeights(
        {name: product.weights for name, product in products.items()},
        {name: product.bias for name, product in products.items() if product.bias},
    )
    shape = survey.open_shape(replaces)
    return Match(params, [x, choices], replaces, lambda out: op.Reshape(out, shape), weights)
