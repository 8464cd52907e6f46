"""How a fused op gets q, k and v from its product, in PyTorch. `csrc/heads.cuh` is the kernel's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional

from clikart_plugins.ops.attention.params import FusedAttention, RotaryAttention

if TYPE_CHECKING:
    from clikart_plugins.indices import StepIndices
    from clikart_plugins.ops.base import Executor, Op


class HeadSplitter:
    """The definition. It computes in float32, and rounds once, to the product's type."""

    def __init__(self, op: FusedAttention, device: torch.device | str = "cpu") -> None:
        self._op = op
        self._weights = [w and torch.tensor(w, device=device) for w in (op.q_norm, op.k_norm)]

    def __call__(self, qkv: torch.Tensor, *angles: torch.Tensor) -> list[torch.Tensor]:
        """q `[T, heads, D]`, and k and v `[T, kv_heads, D]`."""
        op = self._op

        def heads(count: int, first: int, *steps: int) -> torch.Tensor:
            shape = (len(qkv), op.kv_heads, count, op.head_dim)
            return qkv[:, first:].as_strided(shape, (qkv.stride(0), *steps, 1)).flatten(1, 2)

        q, k = heads(op.heads // op.kv_heads, *op.q_columns), heads(1, *op.k_columns, 0)
        q, k = (
            self._transformed(part.float(), weights, *angles).to(qkv.dtype)
            for part, weights in zip((q, k), self._weights, strict=True)
        )
        return [part.contiguous() for part in (q, k, heads(1, *op.v_columns, 0))]

    def _transformed(self, x: torch.Tensor, weights: Any, *angles: torch.Tensor) -> torch.Tensor:
        op = self._op
        if weights is not None:
            x = functional.rms_norm(x, [op.head_dim], weights, op.epsilon)
        if not isinstance(op, RotaryAttention):
            return x
        cos, sin = angles[0][:, None].chunk(2, -1)
        shape, axis = ((-1, 2), -1) if op.interleaved else ((2, -1), -2)
        a, b = x[..., : op.rotary_dim].unflatten(-1, shape).unbind(axis)
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
        return torch.cat([turned, x[..., op.rotary_dim :]], -1)


class SplitFirst:
    """Runs fused ops on an `Executor` that takes only q, k and v."""

    def __init__(self, executor: Executor, layers: Sequence[Op], device: torch.device) -> None:
        self.executor = executor
        self._splitters = {
            at: HeadSplitter(op, device)
            for at, op in enumerate(layers)
            if isinstance(op, FusedAttention)
        }

    def plan(self, step: StepIndices) -> None:
        self.executor.plan(step)

    def run(self, layer: int, *tensors: torch.Tensor) -> None:
        if layer in self._splitters:
            q, k, v = self._splitters[layer](*tensors[:-1])
            tensors = q, k, v, tensors[-1].view_as(q)
        self.executor.run(layer, *tensors)
