"""A LoRA on a quantized weight. Their sum has no quantized form, so the two stay apart."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir
import torch

from clikart_builder.graph.edit import FLOAT, attribute, derived, op, operand, reads, replace
from clikart_builder.sources.weights import Weight


@dataclass(frozen=True, eq=False, kw_only=True)
class Adapted(Weight):
    """As `[outputs, inputs]`, it is `(base + b @ a) * lengths[:, None]`."""

    base: Weight
    a: Weight
    b: Weight
    lengths: Callable[[], torch.Tensor] | None
    by_input: bool
    """The parameter is `[inputs, outputs]`."""

    def bind(self, placeholder: ir.Value, transposed: bool) -> None:
        inputs_first, uses = self.by_input != transposed, list(placeholder.uses())
        if not all(_reads_by_input(*use) is inputs_first for use in uses):
            return super().bind(placeholder, transposed)
        (rank, inputs), outputs = self.a.shape, self.b.shape[0]
        a = derived(lambda: self.a.read().float().numpy().T.copy(), FLOAT, [inputs, rank])
        b = derived(lambda: self.b.read().float().numpy().T.copy(), FLOAT, [rank, outputs])
        for node, slot in uses:
            x, old = operand(node, 1 - slot), node.outputs[0]
            matrix = placeholder if inputs_first else op.Transpose(placeholder, perm=[1, 0])
            base, low = (op.MatMul(x, each) if slot else op.Gather(each, x) for each in (matrix, a))
            new = op.Add(base, op.MatMul(low, b))
            if self.lengths:
                new = op.Mul(new, self.lengths().numpy())
            for bias in reads(node)[2:]:
                new = op.Add(new, bias)
            new.name, new.type, new.shape = old.name, old.type, old.shape
            replace(old, new)
        return self.base.bind(placeholder, transposed)


def _reads_by_input(node: ir.Node, slot: int) -> bool | None:
    """Whether a plain product or lookup takes its matrix as `[inputs, outputs]`. Else None."""
    plain = {"alpha": 1, "beta": 1, "transA": 0, "axis": 0}
    if any(attribute(node, name, value) != value for name, value in plain.items()):
        return None
    known = (node.op_type, slot) in (("MatMul", 1), ("Gemm", 1), ("Gather", 0))
    return not attribute(node, "transB") if known else None
