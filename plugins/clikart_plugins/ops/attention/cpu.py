"""The CPU backend's attention. It reads a float32 cache in place, for any mix of sequences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from clikart_plugins.loops import ONE_THREAD, READ, share
from clikart_plugins.ops.attention import cpu_loops
from clikart_plugins.ops.attention.params import AttentionParams, FusedAttention, RotaryAttention
from clikart_plugins.ops.attention.reference import PoolRows

if TYPE_CHECKING:
    from clikart_plugins.indices import StepIndices
    from clikart_plugins.state import LayerPool


class CpuAttention:
    """An `Executor`. It reads only rows that hold a served key."""

    splits_heads = True

    def __init__(
        self, layers: Sequence[AttentionParams], pools: Sequence[LayerPool], **settings: Any
    ) -> None:
        self._ops, self._groups = layers, [pool.group for pool in pools]
        self._layers = list(map(_layer, layers, pools))
        self._steps: dict[int, tuple[cpu_loops.Sequences, int, int]] = {}
        self._threads = torch.get_num_threads()
        self._tokens = 0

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
            new = (starts[1:] - starts[:-1]).astype(np.int64)
            pairs = new @ np.maximum(totals - new // 2, totals // 2)  # A prompt sees half its own.
            self._steps[group] = sequences, int(pairs), int(totals.sum())
            self._tokens = int(starts[-1])

    def run(self, layer: int, *tensors: torch.Tensor) -> None:
        """`tensors` are the op's inputs and its output."""
        if self._tokens < len(tensors[-1]):
            tensors[-1][self._tokens :] = 0
        self.bind(layer, *tensors)()

    def bind(self, layer: int, *tensors: torch.Tensor) -> Callable[[], None]:
        op, this, tokens = self._ops[layer], self._layers[layer], self._tokens
        *inputs, out = [tensor.numpy() for tensor in tensors]
        # The loops check no index, so each shape is stated here.
        out = out[:tokens].reshape(tokens, op.heads, op.head_dim)
        stored, angles = op.kv_heads * op.stored_dim, np.empty((tokens, 0), np.float32)
        if isinstance(op, FusedAttention):
            q = inputs[0][:tokens].reshape(tokens, op.width)
            new = [q, q]
            if isinstance(op, RotaryAttention):
                angles = inputs[1][:tokens].reshape(tokens, op.rotary_dim)
        else:
            widths = zip(inputs, (op.heads * op.head_dim, stored, stored), strict=False)
            q, *new = (x[:tokens].reshape(tokens, width) for x, width in widths)
        k, v = new or [q[:0]] * 2
        steps, group, threads = self._steps, self._groups[layer], self._threads
        per_pair, per_key = 2 * op.heads * op.head_dim, 2 * READ * stored

        def call() -> None:
            sequences, pairs, keys = steps[group]
            work = pairs * per_pair + keys * per_key
            if work < ONE_THREAD:
                cpu_loops.attend(0, 1, this, sequences, q, k, v, angles, out)
                return
            if new:
                share(cpu_loops.append, threads, tokens * per_key, this, sequences, k, v, angles)
            share(cpu_loops.attend, threads, work, this, sequences, q, k[:0], v[:0], angles, out)

        return call


def _layer(op: AttentionParams, pool: LayerPool) -> cpu_loops.Layer:
    keys, values = PoolRows(pool.keys, 1), PoolRows(pool.values, 1)
    group = op.heads // op.kv_heads
    columns = (0, group * op.head_dim, op.head_dim, 0, op.stored_dim, 0, op.stored_dim)
    norms, epsilon = np.zeros((2, 0), np.float32), None
    if isinstance(op, FusedAttention):
        op.check_supported()
        columns, epsilon = (*op.q_columns, *op.k_columns, *op.v_columns), op.epsilon
        norms = np.array([op.q_norm or (), op.k_norm or ()], np.float32)
    return cpu_loops.Layer(
        keys=keys.table.numpy(),
        values=values.table.numpy(),
        strides=keys.strides,
        page_size=pool.keys.shape[2],
        kv_heads=op.kv_heads,
        group=group,
        columns=columns,
        causal=op.causal,
        window=op.window or 0,
        chunked=op.chunked,
        scale=float(op.scale),
        softcap=float(op.softcap or 0),
        slopes=np.full(op.heads, op.alibi_slopes or 0, np.float32),
        sinks=np.full(op.heads, op.sinks or -np.inf, np.float32),
        norms=norms,
        epsilon=float(epsilon or 0),
        interleaved=isinstance(op, RotaryAttention) and op.interleaved,
    )
