"""The CPU backend's linear attention. Decodes and drafts go straight from slot to slot, all in one
call. Prompts take the reference's chunks."""

import numpy as np
import torch

from clikart_plugins.loops import share
from clikart_plugins.ops.recurrent import cpu_loops
from clikart_plugins.ops.recurrent.params import LinearAttentionParams
from clikart_plugins.ops.recurrent.reference import ReferenceRecurrent, safe_exp

FEW_TOKENS = 12
"""So many take about as long one by one as the shortest chunk does."""
_PASSES = 8
"""Multiply-adds, in the time that it takes to advance one value of a state."""


class CpuLinearAttention(ReferenceRecurrent):
    """An `Executor`, for float32 tensors on the CPU."""

    def _plan_runs(self, starts: np.ndarray, counts: np.ndarray, table: np.ndarray) -> None:
        few = (counts > 0) & (counts <= FEW_TOKENS) & ~table[:, 1:-2:2].any(axis=1)
        self._few = np.column_stack([starts, counts, table[:, 0], table[:, -1]])[few]
        super()._plan_runs(starts, counts * ~few, table)

    def run(self, layer: int, *tensors: torch.Tensor) -> None:
        super().run(layer, *tensors)
        if not len(self._few):
            return
        op, states = self._ops[layer], self._pools[layer].states
        assert isinstance(op, LinearAttentionParams)
        # The loops check no index, so each shape is stated here.
        *inputs, out = (
            x[: self._tokens].view(self._tokens, *shape)
            for x, shape in zip(tensors, [*op.input_shapes, op.input_shapes[0]], strict=True)
        )
        inputs[3] = safe_exp(inputs[3].clone())
        stride, size = states.stride(0), states[0].numel()
        flat = states.as_strided([(len(states) - 1) * stride + size], [1]).numpy()
        arrays = (*(x.contiguous().numpy() for x in inputs), out.numpy())
        work = _PASSES * size * int(self._few[:, 1].sum())
        settings = op.delta, np.float32(op.scale)
        threads = torch.get_num_threads()
        share(cpu_loops.attend, threads, work, self._few, flat, stride, *arrays, *settings)
