"""The grouped product that stands in a traced graph for a loop over experts."""

from collections.abc import Sequence

import onnx_ir as ir
import torch
from torch.nn import functional

from clikart_builder.decoder.lowering.experts import gathered_product
from clikart_builder.graph.edit import op, reads, replace, tidy
from clikart_builder.sources.hooks.base import emit_node

_NODE, _DOMAIN = "GroupedProduct", "export"
Stacked = torch.Tensor | Sequence[torch.Tensor]
"""With the experts on the first axis, or one tensor for each."""


def grouped(
    x: torch.Tensor,
    weights: Stacked,
    choices: torch.Tensor,
    bias: Stacked | None = None,
    *,
    inputs_first: bool = False,
) -> torch.Tensor:
    """x `[T, 1 or S, K]` and choices `[T, S]` to `[T, S, N]`.

    Each expert's matrix is `[N, K]`, or `[K, N]` if `inputs_first`.
    """
    if not (torch.jit.is_tracing() or torch.compiler.is_compiling()):
        rows = x.expand(*choices.shape, -1).flatten(0, 1)
        products = [
            functional.linear(
                row, weights[e].T if inputs_first else weights[e], None if bias is None else bias[e]
            )
            for row, e in zip(rows, choices.flatten().tolist(), strict=True)
        ]
        return torch.stack(products).unflatten(0, choices.shape)
    # As one node, since a traced gather would copy each chosen expert.
    matrices, biases = (
        [s] if isinstance(s, torch.Tensor) else [*(s or ())] for s in (weights, bias)
    )
    like = x.new_empty(*choices.shape, matrices[0].shape[-1 if inputs_first else -2])
    listed = 0 if isinstance(weights, torch.Tensor) else len(matrices)
    attributes = {"listed": listed, "inputs_first": int(inputs_first)}
    return emit_node(_NODE, [x, choices, *matrices, *biases], [like], _DOMAIN, **attributes)[0]


def write_out(model: ir.Model) -> None:
    """Replaces the nodes of `grouped` by standard ones."""
    nodes = [node for node in model.graph if (node.op_type, node.domain) == (_NODE, _DOMAIN)]
    for node in nodes:
        x, choices, *stored = reads(node)
        if listed := node.attributes.get_int("listed"):
            rows = [op.Unsqueeze(value, [0]) for value in stored]
            stored = [op.Concat(*rows[i : i + listed], axis=0) for i in range(0, len(rows), listed)]
        bias = stored[1] if stored[1:] else None
        transposed = not node.attributes.get_int("inputs_first")
        replace(node.outputs[0], gathered_product(x, stored[0], choices, bias, transposed))
    if nodes:
        model.graph = tidy(model).graph
