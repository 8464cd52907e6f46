"""One graph traced at several steps, which is how the rewrite learns what each value is."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from clikart_builder.graph.edit import ROW_LOOKUPS, attribute, dependents, operand
from clikart_builder.graph.trace import StepSize, Trace, Tracer
from clikart_plugins.errors import ClikartError
from clikart_trt.bundle.signature import Input, Signature
from clikart_trt.specs import Shape


class NotPageable(ClikartError):
    """The packed graph would not compute what the source does."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The model cannot be paged: {cause}. `--layout concat` builds the graph as it is."
        )
        self.cause = cause


def past_limit_error(cause: str, length: int) -> ClikartError:
    return ClikartError(f"{cause} Build with `--past-len {length - 1}` or less.")


def cropped_error(tensor: Input, kept: int) -> ClikartError:
    return ClikartError(
        f"The output {tensor.present!r} keeps only {kept:,} tokens, and no sliding window was "
        "found that hides the others, so results would depend on how a prompt is split into "
        f"steps. Export it with its whole cache, or build with `--past-len {kept - 1}` or less."
    )


class Survey:
    """Steps of different sizes and pasts, the last of which ends at the longest built length.

    A step's tokens lie along the graph's "new" axis. A graph that takes one token per sequence
    gets them along its batch axis instead.
    """

    def __init__(self, model: ir.Model, signature: Signature, max_seq_len: int) -> None:
        self.model, self.signature = model, signature
        self.tracer = Tracer(model)
        batch, new = signature.tokens.dims[:2]
        if new != "new" and (batch, new) != ("batch", 1):
            raise NotPageable(f"its tokens have the fixed shape [{batch}, {new}]")
        self.along_batch = new == 1
        longest = max(max_seq_len, 8)
        ends = [(2, 2), (3, 5), (7, min(18, longest)), (5, longest)]
        self.steps = [
            StepSize(1, end - 1, tokens) if self.along_batch else StepSize(tokens, end - tokens)
            for tokens, end in ends
        ]
        self.traces = [self.trace(step) for step in self.steps]
        self.data = self.traces[0].data
        self.inputs = {value.name: value for value in model.graph.inputs}
        self.ids = self.inputs[signature.tokens.name]
        """The input that carries the tokens, which may be embeddings."""
        given = [self.inputs[tensor.name] for tensor in signature.having("ids", "embeddings")]
        self.from_tokens = dependents(model.graph, given, shapes=False)

    def trace(self, step: StepSize) -> Trace:
        return self.tracer.step(self.signature, step)

    def shapes(self, value: ir.Value) -> list[Shape]:
        return [trace.shape(value) for trace in self.traces]

    def contents(self, value: ir.Value) -> list[np.ndarray]:
        return [trace.read(value) for trace in self.traces]

    def varying_axes(self, value: ir.Value) -> list[int]:
        return [i for i, n in enumerate(zip(*self.shapes(value), strict=True)) if len(set(n)) > 1]

    def open_shape(self, value: ir.Value) -> list[int] | None:
        """The shape as a constant Reshape target, if at most one axis varies."""
        axes, shape = self.varying_axes(value), self.shapes(value)[0]
        if len(axes) > 1 or 0 in shape:
            return None
        return [-1 if axis in axes else size for axis, size in enumerate(shape)]

    def token_axis(self, value: ir.Value) -> int | None:
        """The axis that counts the tokens, if no other varies."""
        axes = self.varying_axes(value)
        sizes = [shape[axes[0]] for shape in self.shapes(value)] if len(axes) == 1 else None
        return axes[0] if sizes == [step.tokens for step in self.steps] else None

    def position_offset(self, value: ir.Value) -> int | None:
        """c, for a control value that holds each token's position plus c."""
        offsets = set()
        for step, trace in zip(self.steps, self.traces, strict=True):
            if math.prod(trace.shape(value)) not in (step.tokens, step.new):
                return None
            offsets.update((trace.read(value).ravel() - step.positions.ravel()).tolist())
        return offsets.pop() if len(offsets) == 1 else None

    def kept_rows(self, tensor: Input) -> int | None:
        """How many tokens a KV input's present keeps, if the longest sequence has more."""
        present = next(v for v in self.model.graph.outputs if v.name == tensor.present)
        kept, last = self.shapes(present)[-1][tensor.length_axis], self.steps[-1]
        return kept if kept < last.past + last.new else None

    def position_limit(self) -> int | None:
        """The longest sequence that the graph's tables and fixed cache can hold.

        TensorRT reads zeros past a table's end, without a word.
        """
        limits = [self.signature.capacity] if self.signature.capacity else []
        limits += [self.shapes(operand(node, 0))[0][axis] for node, axis in self.table_cuts()]
        for node in self.model.graph:
            if node.op_type in ROW_LOOKUPS and node.outputs[0] not in self.data:
                table, offset = operand(node, 0), self.position_offset(operand(node, 1))
                if offset is not None and not self.varying_axes(table):
                    limits.append(self.shapes(table)[0][attribute(node, "axis", 0)] - offset)
        return min(limits, default=None)

    def table_cuts(self) -> Iterator[tuple[ir.Node, int]]:
        """Each Slice that cuts a fixed axis at the sequence's length, and that axis."""
        ends = [[step.past + step.new] for step in self.steps]
        for node in self.model.graph:
            if node.op_type != "Slice" or node.outputs[0] in self.data:
                continue
            if [array.tolist() for array in self.contents(operand(node, 2))] == ends:
                axes = node.inputs[3] if len(node.inputs) > 3 else None
                axis = self.traces[0].read(axes).item() if axes else 0
                if len({shape[axis] for shape in self.shapes(operand(node, 0))}) == 1:
                    yield node, axis
