"""The recurrent ops in PyTorch, in float32. Kernels must equal it, and it runs on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from clikart_plugins.ops.recurrent.params import (
    CausalConvParams,
    LinearAttentionParams,
    RecurrentOp,
    SelectiveScanParams,
)

if TYPE_CHECKING:
    from clikart_plugins.indices import StepIndices
    from clikart_plugins.state import StatePool

CHUNK = 64
PER_KEY_CHUNK = 16
"""A decay for each key needs `[chunk, chunk, key_dim]` factors."""
BATCHED_STATE = 1 << 15
"""Values. Decodes of larger states go one by one, to copy less and stay in the CPU's cache."""


def convolve(
    op: CausalConvParams, state: Tensor, x: Tensor, *, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, history = x.shape[1], state.shape[1]
    out = torch.addcmul(bias, x, weight[-1])
    for tap, start in enumerate(range(0, history, op.dilation)):
        kept = min(history - start, tokens)  # so many tokens reach back into the state
        out[:, :kept].addcmul_(state[:, start : start + kept], weight[tap])
        if kept < tokens:
            out[:, kept:].addcmul_(x[:, :-kept], weight[tap])
    state = torch.cat([state[:, tokens:], x[:, max(tokens - history, 0) :]], dim=1)
    return torch.nn.functional.silu(out, inplace=True) if op.silu else out, state


def attend(op: LinearAttentionParams, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    # As `[B, key_heads, heads of each or 1, T, size]`, so that q and k broadcast.
    parts = [x.transpose(1, 2).unflatten(1, (op.key_heads, -1)) for x in inputs]
    state, outs = state.unflatten(1, (op.key_heads, -1)), []
    size = PER_KEY_CHUNK if op.decay_per_key else CHUNK
    for chunk in zip(*(part.split(size, dim=-2) for part in parts), strict=True):
        step = _attend_token if chunk[0].shape[-2] == 1 else _attend_chunk
        out, state = step(op, state, *chunk)
        outs.append(out)
    return torch.cat(outs, dim=-2).flatten(1, 2).transpose(1, 2) * op.scale, state.flatten(1, 2)


def _attend_token(op: LinearAttentionParams, state: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    v, q, k, decay, beta = inputs
    state = state * decay.exp().mT
    state.addcmul_(k.mT, beta * (v - k @ state) if op.delta else v)
    return q @ state, state


def _attend_chunk(op: LinearAttentionParams, state: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Within a chunk, every token's u follows from one triangular system."""
    u, q, k, decay, beta = inputs
    # In float64, since the differences of large sums must still show a small decay.
    total = decay.double().cumsum(dim=-2)
    causal = u.new_ones(u.shape[-2], u.shape[-2]).tril()
    between = safe_exp((total.unsqueeze(-2) - total.unsqueeze(-3)) * causal[..., None])

    def scores(rows: Tensor) -> Tensor:
        if op.decay_per_key:
            return (between * k.unsqueeze(-3) @ rows.unsqueeze(-1)).squeeze(-1) * causal
        return rows @ k.mT * causal * between.squeeze(-1)

    from_start, to_end = safe_exp(total), safe_exp(total[..., -1:, :] - total)
    if op.delta:
        missing = beta * (u - k * from_start @ state)
        u = torch.linalg.solve_triangular(
            beta * scores(k), missing, upper=False, unitriangular=True
        )
    out = q * from_start @ state + scores(q) @ u
    return out, from_start[..., -1:, :].mT * state + (k * to_end).mT @ u


def safe_exp(logarithm: Tensor) -> Tensor:
    """Never so small that products with it are subnormal, which CPUs compute very slowly."""
    return logarithm.float().clamp_(min=-40).exp_()


def scan(
    op: SelectiveScanParams, state: Tensor, *inputs: Tensor, rate: Tensor
) -> tuple[Tensor, Tensor]:
    outs = []
    for v, q, k, dt in zip(*(x.split(PER_KEY_CHUNK, dim=1) for x in inputs), strict=True):
        factors, states = safe_exp(dt[..., None] * rate), v[..., None] * k[:, :, None]
        states[:, 0].addcmul_(factors[:, 0], state)
        _accumulate(factors, states)
        outs.append((states @ q[..., None]).squeeze(-1))
        state = states[:, -1]
    return torch.cat(outs, dim=1), state


def _accumulate(factors: Tensor, terms: Tensor) -> None:
    """`terms[:, t] += factors[:, t] * terms[:, t - 1]` for each t in turn, by halving."""
    if (count := terms.shape[1]) > 1:
        odd, even = slice(1, None, 2), slice(0, count - 1, 2)
        terms[:, odd].addcmul_(factors[:, odd], terms[:, even])
        _accumulate(factors[:, odd] * factors[:, even], terms[:, odd])
        terms[:, 2::2].addcmul_(factors[:, 2::2], terms[:, 1 : count - 1 : 2])


ADVANCE: dict[type, Callable[..., tuple[Tensor, Tensor]]] = {
    CausalConvParams: convolve,
    LinearAttentionParams: attend,
    SelectiveScanParams: scan,
}
"""`advance(op, state, *inputs, **weights)`, for states `[B, ...]` and inputs `[B, T, ...]`, gives
the output and the next state, and leaves `state` as it was."""


def plain_recurrent(
    op: RecurrentOp,
    *inputs: Tensor,
    weights: Mapping[str, Tensor] | None = None,
    narrow: Any = None,
) -> Tensor:
    """One whole sequence. No kernel holds an inner value in less range than its output."""
    state = inputs[0].new_zeros(1, *op.state_shape, dtype=torch.float32)
    wide = (x[None].float() for x in inputs)
    return ADVANCE[type(op)](op, state, *wide, **weights or {})[0][0].to(inputs[0].dtype)


class _Run(NamedTuple):
    """B runs of T tokens, each from one slot to another."""

    tokens: Tensor | slice
    sources: Tensor | slice | None
    """None to start from zeros."""
    targets: Tensor | slice


class ReferenceRecurrent:
    def __init__(
        self,
        ops: Sequence[RecurrentOp],
        pools: Sequence[StatePool],
        *,
        dtype: torch.dtype,
        max_tokens: int,
        weights: Sequence[Mapping[str, Tensor]] = (),
    ) -> None:
        self._ops, self._pools = ops, pools
        self._weights = weights or [{}] * len(ops)
        self._runs: list[_Run] = []
        self._tokens = 0

    def plan(self, step: StepIndices) -> None:
        host = step.for_group(self._pools[0].group).host
        starts, table = host.cu_seqlens_q.astype(np.int64), host.kvcache_start.astype(np.int64)
        self._runs, self._tokens = [], int(starts[-1])
        self._plan_runs(starts[:-1], np.diff(starts), table)

    def _plan_runs(self, starts: np.ndarray, counts: np.ndarray, table: np.ndarray) -> None:
        device = self._pools[0].states.device
        decodes = (counts == 1) & (table[:, 0] >= 0)
        if decodes.sum() > 1 and self._pools[0].states[0].numel() <= BATCHED_STATE:
            parts = (starts[decodes], table[decodes, 0], table[decodes, -1])
            self._runs.append(_Run(*(torch.from_numpy(part).to(device) for part in parts)))
            counts[decodes] = 0
        for sequence in counts.nonzero()[0]:
            start, (first, *pairs) = int(starts[sequence]), table[sequence].tolist()
            source, done = slice(first, first + 1) if first >= 0 else None, 0
            for end, slot in zip(pairs[::2], pairs[1::2], strict=True):
                if end:
                    target = slice(slot, slot + 1)
                    self._runs.append(_Run(slice(start + done, start + end), source, target))
                    source, done = target, end

    def run(self, layer: int, *tensors: Tensor) -> None:
        *inputs, out = tensors
        op, states = self._ops[layer], self._pools[layer].states
        for tokens, sources, targets in self._runs:
            state = states.new_zeros(1, *op.state_shape) if sources is None else states[sources]
            own = (x[tokens].float().unflatten(0, (len(state), -1)) for x in inputs)
            result, states[targets] = ADVANCE[type(op)](op, state, *own, **self._weights[layer])
            out[tokens] = result.flatten(0, 1).to(out.dtype)
        out[self._tokens :] = 0
