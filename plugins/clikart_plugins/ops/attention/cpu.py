"""The CPU backend's attention. It reads a float32 cache in place, for any mix of sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from clikart_plugins.loops import share
from clikart_plugins.ops.attention import cpu_loops
from clikart_plugins.ops.attention.reference import PoolRows

if TYPE_CHECKING:
    from clikart_plugins.indices import StepIndices
    from clikart_plugins.ops.attention.params import AttentionParams
    from clikart_plugins.state import LayerPool

_READ = 8
"""Multiply-adds, in the time that it takes to read a value from memory."""


class CpuAttention:
    """An `Executor`. It reads only rows that hold a served key."""

    def __init__(
        self, layers: Sequence[AttentionParams], pools: Sequence[LayerPool], **settings: Any
    ) -> None:
        self._ops, self._groups = layers, [pool.group for pool in pools]
        self._layers = list(map(_layer, layers, pools))
        self._steps: dict[int, tuple[cpu_loops.Sequences, int, int]] = {}
        self._threads = torch.get_num_threads()
        self._tokens, self._no_angles = 0, np.zeros((0, 0), np.float32)

    @staticmethod
    def takes(pool: LayerPool) -> bool:
        table = PoolRows(pool.keys, 1).table
        return table.is_cpu and table.dtype == torch.float32 and table.is_contiguous()

    def plan(self, step: StepIndices) -> None:
        for group in set(self._groups):
            host = step.for_group(group).host
            starts, totals, offsets = host.cu_seqlens_q, host.cu_seqlens_k, host.kv_position_offset
            # A continuous slot is a page that holds the whole sequence.
            pages = host.kvcache_start if host.slot_ids is None else host.slot_ids[:, None]
            arrays = starts, totals, 0 * totals if offsets is None else offsets, pages
            sequences = cpu_loops.Sequences(*(np.ascontiguousarray(a, np.int32) for a in arrays))
            pairs = (starts[1:] - starts[:-1]).astype(np.int64) @ totals
            self._steps[group] = sequences, int(pairs), int(totals.sum())
            self._tokens = int(starts[-1])
        self._no_angles = np.zeros((self._tokens, 0), np.float32)

    def run(self, layer: int, *tensors: torch.Tensor) -> None:
        """`tensors` are the op's inputs and its output."""
        op, this, tokens = self._ops[layer], self._layers[layer], self._tokens
        sequences, pairs, keys = self._steps[self._groups[layer]]
        *inputs, out = [tensor.numpy() for tensor in tensors]
        if tokens < len(out):
            out[tokens:] = 0
        # The loops check no index, so each shape is stated here.
        out, angles = out[:tokens].reshape(tokens, op.heads, op.head_dim), self._no_angles
        stored = op.kv_heads * op.stored_dim
        widths = op.heads * op.head_dim, stored, stored
        q, *new = (x[:tokens].reshape(tokens, n) for x, n in zip(inputs, widths, strict=False))
        if new:
            work = 2 * _READ * tokens * stored
            share(cpu_loops.append, self._threads, work, this, sequences, *new, angles)
        work = 2 * op.head_dim * (pairs * op.heads + _READ * keys * op.kv_heads)
        share(cpu_loops.attend, self._threads, work, this, sequences, q, angles, out)


def _layer(op: AttentionParams, pool: LayerPool) -> cpu_loops.Layer:
    keys, values = PoolRows(pool.keys, 1), PoolRows(pool.values, 1)
    group = op.heads // op.kv_heads
    return cpu_loops.Layer(
        keys=keys.table.numpy(),
        values=values.table.numpy(),
        strides=keys.strides,
        page_size=pool.keys.shape[2],
        kv_heads=op.kv_heads,
        group=group,
        columns=(0, group * op.head_dim, op.head_dim, 0, op.stored_dim, 0, op.stored_dim),
        causal=op.causal,
        window=op.window or 0,
        chunked=op.chunked,
        scale=float(op.scale),
        softcap=float(op.softcap or 0),
        slopes=np.full(op.heads, op.alibi_slopes or 0, np.float32),
        sinks=np.full(op.heads, op.sinks or -np.inf, np.float32),
        norms=np.zeros((2, 0), np.float32),
        epsilon=0.0,
        interleaved=False,
    )
