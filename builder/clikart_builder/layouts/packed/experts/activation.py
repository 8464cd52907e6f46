"""Learns what lies between two products by running it, and proves that the op does the same."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product as combinations
from typing import get_args

import numpy as np
import onnx_ir as ir
import torch

from clikart_builder.graph.edit import ancestors, attribute, reads
from clikart_builder.layouts.packed.experts.products import Product
from clikart_builder.layouts.packed.subgraph import Subgraph
from clikart_builder.layouts.survey import Survey
from clikart_plugins.ops.experts.params import Activation, ExpertsParams, Function, Gating
from clikart_plugins.ops.experts.reference import activate, split

_TOLERANCE = 3e-5
"""Of a result's size. GELU's two forms differ by ten times as much."""


def measure(
    survey: Survey, first: Sequence[Product], down: Product, op: ExpertsParams
) -> ExpertsParams | None:
    """`op` with the activation that leads from the `first` products, gate and up, to `down`.

    None if the op has no such activation.
    """
    inner, outputs = down.matrices.columns, [product.out for product in first]
    gatings: dict[tuple[int, int], tuple[Gating, ...]] = {
        (1, inner): ("none",),
        (1, 2 * inner): ("halves", "pairs"),
        (2, inner): ("apart",),
    }
    step, rng = survey.steps[2], np.random.default_rng(0)
    # Of all sizes up to float16's largest, so that any limit shows.
    feeds = {
        value: (rng.choice([-1, 1], shape) * 10 ** rng.uniform(-1.5, 4.8, shape)).astype(np.float32)
        for value, shape in zip(outputs, map(survey.trace(step).shape, outputs), strict=True)
    }
    (result,) = Subgraph(survey, outputs, [down.x])(step, feeds)
    if result.size * op.up.rows != feeds[outputs[0]].size * inner:
        return None
    expected = torch.from_numpy(result).view(-1, inner)
    given = [torch.from_numpy(array).view(-1, op.up.rows) for array in feeds.values()]
    numbers = _numbers(survey, outputs, down.x)
    for gating in gatings.get((len(first), op.up.rows), ()):
        gated = replace(op, gating=gating)
        gate, up = given if gating == "apart" else split(gated, given[0])
        # Where the function is near 0, a sigmoid's rounding is large beside the result.
        factors = (0.1 + 0.02 * gate.abs()) * (1 if up is None else 1 + up.abs())
        slack = _TOLERANCE * (expected.abs() + factors)
        for how in _candidates(numbers):
            if ((activate(how, gate, up) - expected).abs() <= slack).all():
                return replace(gated, activation=how)
    return None


def _numbers(survey: Survey, inputs: list[ir.Value], output: ir.Value) -> list[float]:
    """The single floats that the activation mentions."""
    nodes = ancestors([output], lambda value: value in inputs or value not in survey.data)
    trace, found = survey.traces[0], {attribute(node, "alpha") for node in nodes} - {None}
    for value in {value for node in nodes for value in reads(node)} - survey.data:
        if np.prod(trace.shape(value)) == 1 and value.dtype and value.dtype.is_floating_point():
            found.add(float(trace.read(value).item()))
    return sorted(number for number in found if np.isfinite(number))


def _candidates(numbers: list[float]) -> Iterator[Activation]:
    """The plainest first."""
    positive = [number for number in numbers if number > 0]
    shapes = [(function, 1.0) for function in get_args(Function)]
    shapes += [("swish", alpha) for alpha in positive]
    limits = [(None, False), *combinations(positive, (False, True))]
    for offset, (limit, after), (function, alpha) in combinations([0.0, *numbers], limits, shapes):
        yield Activation(
            function=function, alpha=alpha, limit=limit, limit_after=after, offset=offset
        )
