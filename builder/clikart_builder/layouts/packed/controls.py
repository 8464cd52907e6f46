"""Detaches the graph from its mask, past and shapes.

Outside attention, exporters read those inputs only for sizes and positions. Each such value is
named by what it holds in the survey's steps, and is then made from the packed inputs instead.
"""

import math
from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import (
    INT64,
    SHAPE_READERS,
    branch,
    constant,
    dependents,
    op,
    operand,
)
from clikart_builder.graph.trace import StepSize, describe
from clikart_builder.layouts.survey import NotPageable, Survey, past_limit_error
from clikart_plugins.errors import ClikartError

Recipe = Callable[[], ir.Value]
"""Makes a value anew for each reader, so that nothing derived from a shape crosses pieces."""


def detach(
    survey: Survey,
    outputs: list[ir.Value],
    positions: ir.Value,
    substitutes: dict[ir.Value, ir.Value],
) -> None:
    """Edits what `outputs` need, with `substitutes` put in, until they read no source input."""
    controls = _Controls(survey, positions, substitutes)
    edits: list[tuple[ir.Node, int, ir.Value]] = []
    seen: set[ir.Node] = set()
    stack = [output.producer() for output in outputs]
    while stack:
        node = stack.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        for slot, old in enumerate(node.inputs):
            if old is not None:
                edits.append((node, slot, new := controls.settle(node, slot)))
                stack.append(new.producer())
    # Only now, since the survey computes values from the graph as it was.
    for node, slot, new in edits:
        node.replace_input_with(slot, new)


class _Controls:
    def __init__(
        self, survey: Survey, positions: ir.Value, substitutes: dict[ir.Value, ir.Value]
    ) -> None:
        self.survey, self.positions, self.substitutes = survey, positions, substitutes
        self.traced = survey.traces[0].shapes
        graph = survey.model.graph
        self.varying = dependents(graph, graph.inputs, shapes=True) - survey.data
        self.recipes: dict[ir.Value, Recipe | None] = {}

    def settle(self, node: ir.Node, slot: int) -> ir.Value:
        """The simplest value that a needed node can read in place of one of its inputs."""
        value = operand(node, slot)
        reshapes = node.op_type == "Reshape" and slot == 1 and node.outputs[0] in self.traced
        if reshapes and (target := self.survey.open_shape(node.outputs[0])) is not None:
            return constant(np.array(target, np.int64))
        while value in self.traced:
            if value in self.substitutes:
                return self.substitutes[value]
            if recipe := self.recipe(value):
                return recipe()
            source = value.producer()
            if source is None or (source.op_type in SHAPE_READERS and value in self.varying):
                raise NotPageable(
                    f"outside attention, {describe(node)} depends on the length, mask or past of "
                    "its sequence"
                )
            if (simpler := self.bypass(source, value)) is None:
                break
            value = simpler
        return value

    def recipe(self, value: ir.Value) -> Recipe | None:
        if value not in self.varying:
            return None
        if value not in self.recipes:
            self.recipes[value] = self.name(value)
        return self.recipes[value]

    def name(self, value: ir.Value) -> Recipe | None:
        """Finds `value` to be a constant, a size, the positions, or one number throughout."""
        dtype, node, shapes = value.dtype, value.producer(), self.survey.shapes(value)
        assert dtype is not None
        single = all(math.prod(shape) == 1 for shape in shapes)
        if dtype.is_floating_point() and not (single or (node and node.op_type == "Range")):
            return None
        if len({len(shape) for shape in shapes}) > 1:
            return None
        arrays = self.survey.contents(value)
        if all(np.array_equal(array, arrays[0]) for array in arrays):
            return lambda: constant(arrays[0])
        if single and np.array_equal(arrays[0], arrays[1]):
            raise self.switch_error(value)
        if len(set(shapes)) == 1 and dtype != ir.DataType.BOOL:
            sizes = self.by_token_count(arrays)
            return sizes and (lambda: op.Cast(sizes(), to=dtype))
        offset = self.survey.position_offset(value)
        if offset is not None and self.survey.token_axis(value) is not None:
            shifted = op.Add(op.Cast(self.positions, to=dtype), np.array(offset, dtype.numpy()))
            made = op.Reshape(shifted, self.survey.open_shape(value))
            return lambda: made
        if (fill := self.uniform(value)) is not None:
            shape = self.by_token_count([np.array(shape) for shape in shapes])
            return shape and (lambda: op.Expand(fill, shape()))
        return None

    def by_token_count(self, arrays: list[np.ndarray]) -> Recipe | None:
        """Fits `slope * tokens + base`."""
        counts = [step.tokens for step in self.survey.steps]
        slope = ((arrays[1] - arrays[0]) // (counts[1] - counts[0])).astype(np.int64)
        base = (arrays[0] - slope * counts[0]).astype(np.int64)
        if any((slope * n + base != array).any() for n, array in zip(counts, arrays, strict=True)):
            return None
        return lambda: op.Add(op.Mul(op.Squeeze(op.Shape(self.positions)), slope), base)

    def uniform(self, value: ir.Value) -> np.ndarray | None:
        if value in self.survey.data:
            return None
        found = np.unique(np.concatenate([array.ravel() for array in self.survey.contents(value)]))
        return found.reshape(()) if len(found) == 1 else None

    def bypass(self, node: ir.Node, value: ir.Value) -> ir.Value | None:
        """A way around the node that makes `value`, where the survey shows one."""
        if node.op_type not in ("If", "Where"):
            return self.table(node) if value in self.varying else None
        taken = self.uniform(operand(node, 0))
        if node.op_type == "If":
            if taken is None:
                raise self.switch_error(operand(node, 0))
            return branch(node, bool(taken)).outputs[node.outputs.index(value)]
        chosen = operand(node, 1 if taken else 2)
        same = taken is not None and self.survey.shapes(chosen) == self.survey.shapes(value)
        return chosen if same else None

    def table(self, node: ir.Node) -> ir.Value | None:
        """Older exports cut a table by the sequence's length: `[:total]` or `[past:total]`."""
        if node.op_type not in ("Range", "Slice"):
            return None
        steps = self.survey.steps
        first = int(node.op_type == "Slice")
        start, end, *rest = (
            [array.ravel().tolist() for array in self.survey.contents(value)]
            for value in node.inputs[first:]
            if value is not None
        )
        strides = rest[first:]
        if end != [[p.past + p.new] for p in steps] or (strides and strides[0][0] != [1]):
            return None
        if start == [[0]] * len(steps):
            return (
                operand(node, 0) if first else constant(self.survey.contents(node.outputs[0])[-1])
            )
        if first and start == [[p.past] for p in steps] and not self.survey.along_batch:
            positions = op.Cast(self.positions, to=INT64)
            return op.Gather(operand(node, 0), positions, axis=rest[0][0][0] if rest else 0)
        return None

    def switch_error(self, value: ir.Value) -> ClikartError:
        """For a value that holds still up to some length, as LongRoPE's choice of factors does."""

        def at(length: int) -> np.ndarray:
            return self.survey.trace(StepSize(new=1, past=length - 1)).read(value)

        last = self.survey.steps[-1]
        lengths = range(1, last.past + last.new + 1)
        kept = bisect_left(lengths, True, key=lambda n: not np.array_equal(at(n), at(1)))
        if kept == len(lengths):
            node = value.producer()
            return NotPageable(
                f"{describe(node) if node else value.name} depends on the step's size"
            )
        error = past_limit_error(
            f"The model changes how it treats all tokens once the batch's longest position passes "
            f"{kept}, as LongRoPE and dynamic rotary scaling do. In a packed batch, one long "
            "sequence would change its neighbours' logits.",
            kept,
        )
        if value.dtype != ir.DataType.BOOL:
            return error
        return ClikartError(
            f"{error} Or pass `--long-rope`, for the long factors at every position."
        )
