"""The CPU backend's experts. It computes in float32, from the weights as they are stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from clikart_plugins.errors import ClikartError
from clikart_plugins.loops import READ, share
from clikart_plugins.ops.experts import cpu_loops
from clikart_plugins.ops.experts.reference import Weights, with_products

if TYPE_CHECKING:
    from clikart_plugins.indices import StepIndices
    from clikart_plugins.ops.experts.params import ExpertsParams


class CpuExperts:
    """An `Executor`."""

    def __init__(
        self,
        ops: Sequence[ExpertsParams],
        pools: Sequence[None],
        *,
        max_tokens: int,
        weights: Sequence[Weights],
        **settings: Any,
    ) -> None:
        self._ops, self._tokens = ops, max_tokens
        self._products = [
            {name: _Product(op, name, own) for name in op.matrices}
            for op, own in zip(ops, weights, strict=True)
        ]

    def plan(self, step: StepIndices) -> None:
        self._tokens = int(step.host.cu_seqlens_q[-1])

    def run(self, layer: int, x: torch.Tensor, choices: torch.Tensor, out: torch.Tensor) -> None:
        real = slice(self._tokens)
        out[real] = with_products(self._ops[layer], x[real], choices[real], self._products[layer])
        out[self._tokens :] = 0


class _Product:
    def __init__(self, op: ExpertsParams, name: str, weights: Weights) -> None:
        self._matrices = matrices = op.matrices[name]
        stated = matrices.weights(op.experts)
        own = {part: weights[f"{name}.{part}"] for part in stated}
        for part, (shape, dtype) in stated.items():  # The loops check no index.
            types = [dtype] if dtype else cpu_loops.TYPES[:3]
            if own[part].shape != shape or _type(own[part]) not in types:
                raise ClikartError(f"The experts' {name}.{part} is not {types[0]} {shape}.")
        raw = {part: own[part].contiguous().view(torch.uint8).numpy() for part in own}
        element = _type(own["values"]) if matrices.element == "float" else matrices.element
        none = np.zeros((0, 0, 0), np.uint8)
        self._stack = cpu_loops.Stack(
            values=raw["values"],
            scales=raw.get("scales", none),
            zeros=raw.get("zeros", none),
            factors=own.get("factors", torch.ones(op.experts)).numpy(),
            value_type=cpu_loops.TYPES.index(element),
            scale_type=cpu_loops.TYPES.index(matrices.scales.replace("e4m3", "fp8")),
            block=matrices.block,
        )
        self._bias, self._threads = own.get("bias"), torch.get_num_threads()

    def __call__(
        self, x: torch.Tensor, experts: torch.Tensor, counts: torch.Tensor
    ) -> torch.Tensor:
        rows, columns = self._matrices.rows, self._matrices.columns
        out, starts = x.new_empty(len(x), rows), np.concatenate([[0], counts.numpy().cumsum()])
        arrays = (
            experts.long().numpy(),
            starts,
            x.view(len(x), columns).contiguous().numpy(),
            out.numpy(),
        )
        work = rows * columns * (len(x) + READ // 2 * len(experts))
        share(cpu_loops.product, self._threads, work, self._stack, *arrays)
        return (
            out if self._bias is None else out.add_(self._bias[experts.repeat_interleave(counts)])
        )


def _type(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
