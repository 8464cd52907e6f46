"""The attention op in PyTorch: its definition, and a version for any cache and device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from clikart_plugins.ops.attention.params import keys_seen
from clikart_plugins.ops.attention.planning.balance import ragged

if TYPE_CHECKING:
    from clikart_plugins.indices import HostIndices, StepIndices
    from clikart_plugins.ops.attention.params import AttentionParams
    from clikart_plugins.state import LayerPool

QUERY_CHUNK = 256  # bounds the score matrix of a long prompt


def plain_attention(
    params: AttentionParams, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, offset: int = 0
) -> torch.Tensor:
    """The op's definition, for one sequence with no cache. It computes in the dtype of its inputs.

    k and v are `[total, kv_heads, stored_dim]`, from position `offset` on, and q `[new, heads, D]`
    belongs to the last `new` of them, if the op is causal. Returns `[new, heads, D]`.
    """
    if len(q) > QUERY_CHUNK and not params.causal:
        return torch.cat([plain_attention(params, part, k, v) for part in q.split(QUERY_CHUNK)])
    if len(q) > QUERY_CHUNK:
        ends = [min(end, len(q)) for end in range(QUERY_CHUNK, len(q) + QUERY_CHUNK, QUERY_CHUNK)]
        chunks = zip(q.split(QUERY_CHUNK), (len(k) - len(q) + end for end in ends), strict=True)
        return torch.cat(
            [plain_attention(params, part, k[:n], v[:n], offset=offset) for part, n in chunks]
        )

    k, v = _joined(params, k, v)
    grouped = q.unflatten(1, (params.kv_heads, -1))
    scores = params.scale * torch.einsum("ikgd,jkd->kgij", grouped, k).flatten(0, 1)
    ahead = _distances(len(q) if params.causal else 1, len(k), q.device)
    if params.softcap:
        scores = params.softcap * torch.tanh(scores / params.softcap)
    if params.alibi_slopes:
        scores = scores + scores.new_tensor(params.alibi_slopes)[:, None, None] * ahead
    scores = scores.masked_fill(~_visible(ahead, params.window, params.chunked, offset), -math.inf)
    if params.sinks:
        sinks = scores.new_tensor(params.sinks)[:, None, None].expand(-1, len(q), 1)
        scores = torch.cat([scores, sinks], dim=-1)
    weights = scores.softmax(-1)[..., : len(k)].unflatten(0, (params.kv_heads, -1))
    return torch.einsum("kgij,jkd->ikgd", weights, v).flatten(1, 2)


def _distances(new: int, total: int, device: torch.device) -> torch.Tensor:
    """`[new, total]`: key position minus query position."""
    positions = torch.arange(total, device=device)
    return positions - positions[total - new :, None]


def _visible(ahead: torch.Tensor, window: int | None, chunked: bool, offset: int) -> torch.Tensor:
    """`offset` is the position of the first key."""
    if window is None:
        return ahead <= 0
    return (ahead <= 0) & (ahead > -keys_seen(offset - ahead[:, :1], window, chunked))


def _joined(params: AttentionParams, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
    """The keys and the values that the stored rows stand for."""
    return [torch.cat([k, v], -1)] * 2 if params.latent else [k, v]


class ReferenceAttention:
    """An `Executor` made of PyTorch operations, in float32.

    It reads only rows that hold a served key, so what else is in the pool cannot matter.
    """

    def __init__(
        self,
        layers: Sequence[AttentionParams],
        pools: Sequence[LayerPool],
        *,
        dtype: torch.dtype,
        max_tokens: int,
    ) -> None:
        self._layers = [_Layer(params, pool) for params, pool in zip(layers, pools, strict=True)]
        self._work_lists: dict[_Addressing, _WorkList] = {}

    def plan(self, step: StepIndices) -> None:
        self._work_lists = {}
        for layer in self._layers:
            if (at := layer.addressing) not in self._work_lists:
                self._work_lists[at] = _WorkList(layer, step.for_group(at.group).host)

    def run(self, layer: int, q: torch.Tensor, *tensors: torch.Tensor) -> None:
        """`tensors` are k, v and the output. An op that only reads takes no k and v."""
        *appended, out = tensors
        this = self._layers[layer]
        work = self._work_lists[this.addressing]
        if work.tokens < len(out):
            out[work.tokens :] = 0
            appended = [new[: work.tokens] for new in appended]
        for rows, new in zip((this.keys, this.values), appended, strict=False):
            rows.write(work.appended, new)
        for chunk in work.chunks:
            out[chunk.tokens] = this.attend(q[chunk.tokens].float(), chunk)


class PoolRows:
    """One pool as a table whose rows are keys, so that one number addresses each."""

    def __init__(self, pool: torch.Tensor, scale: float) -> None:
        pages, heads, page_size, dim = pool.shape
        # Rows overlap where the arena's strides are not whole keys. Those between are never used.
        unit = math.gcd(pool.stride(0), pool.stride(1), dim)
        self.strides = (pool.stride(0) // unit, pool.stride(1) // unit, dim // unit)
        last = int(np.dot(self.strides, (pages - 1, heads - 1, page_size - 1)))
        self.table = pool.as_strided((last + 1, dim), (unit, 1))
        self._scale = scale

    def write(self, rows: torch.Tensor, new: torch.Tensor) -> None:
        new = new.flatten(0, 1)
        if self.table.itemsize == 1:
            largest = torch.finfo(self.table.dtype).max
            stored = (new.float() / self._scale).clamp(-largest, largest).to(self.table.dtype)
            self.table.view(torch.uint8).index_copy_(0, rows, stored.view(torch.uint8))
        else:
            self.table.index_copy_(0, rows, new.to(self.table.dtype))

    def read(self, rows: torch.Tensor) -> torch.Tensor:
        """`[kv_heads, keys]` rows as `[kv_heads, keys, D]` float32."""
        if self.table.itemsize == 1:
            stored = self.table.view(torch.uint8).index_select(0, rows.flatten())
            found = stored.view(self.table.dtype).float() * self._scale
        else:
            found = self.table.index_select(0, rows.flatten()).float()
        return found.unflatten(0, rows.shape)


class _Addressing(NamedTuple):
    """Layers that agree on this share one work list."""

    group: int
    heads: int
    kv_heads: int
    window: int | None
    chunked: bool
    causal: bool
    page_size: int
    strides: tuple[int, int, int]


class _Chunk(NamedTuple):
    tokens: slice
    rows: torch.Tensor
    """`[kv_heads, keys]`"""
    mask: torch.Tensor | None
    """`[new, keys]`, added to the scores. None where it is the plain causal triangle, or none."""
    offset: int
    """The position of the first of `rows`."""


class _Layer:
    def __init__(self, params: AttentionParams, pool: LayerPool) -> None:
        self.params = params
        self.keys = PoolRows(pool.keys, pool.key_scale)
        self.values = PoolRows(pool.values, pool.value_scale)
        self.addressing = _Addressing(
            pool.group,
            params.heads,
            params.kv_heads,
            params.window,
            params.chunked,
            params.causal,
            pool.keys.shape[2],
            self.keys.strides,
        )

    def attend(self, q: torch.Tensor, chunk: _Chunk) -> torch.Tensor:
        params = self.params
        k, v = self.keys.read(chunk.rows), self.values.read(chunk.rows)
        if params.softcap or params.alibi_slopes or params.sinks:
            return plain_attention(
                params, q, k.transpose(0, 1), v.transpose(0, 1), offset=chunk.offset
            )
        k, v = _joined(params, k, v)
        return functional.scaled_dot_product_attention(
            q.transpose(0, 1)[None],
            k[None],
            v[None],
            attn_mask=chunk.mask,
            is_causal=params.causal and chunk.mask is None,
            scale=params.scale,
            enable_gqa=True,
        )[0].transpose(0, 1)


class _WorkList:
    """The table rows that one step writes and reads."""

    def __init__(self, layer: _Layer, host: HostIndices) -> None:
        self._at = at = layer.addressing
        self._device = layer.keys.table.device
        # A continuous slot is a page that holds the whole sequence.
        pages = host.kvcache_start if host.slot_ids is None else host.slot_ids[:, None]
        self._pages = np.asarray(pages)
        self._head_rows = np.arange(at.kv_heads) * at.strides[1]

        starts, totals = host.cu_seqlens_q.astype(np.int64), host.cu_seqlens_k.astype(np.int64)
        counts = np.diff(starts)
        self._offsets = 0 * totals if host.kv_position_offset is None else host.kv_position_offset
        sequence, within = ragged(counts)
        key = (totals - counts)[sequence] + within if at.causal else (totals - 1)[sequence]
        self.tokens = len(key)
        self.appended = self._tensor((self._rows(sequence, key)[:, None] + self._head_rows).ravel())
        self.chunks = [
            self._chunk(b, int(starts[b]), int(counts[b]), int(totals[b]))
            for b in np.flatnonzero(counts).tolist()
        ]

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    def _rows(self, sequence: np.ndarray | int, key: np.ndarray) -> np.ndarray:
        """Where KV head 0 of these served keys lies."""
        column, within = np.divmod(key, self._at.page_size)
        page = self._pages[sequence, column].astype(np.int64)
        return page * self._at.strides[0] + within * self._at.strides[2]

    def _chunk(self, sequence: int, start: int, new: int, total: int) -> _Chunk:
        window, chunked, offset = self._at.window, self._at.chunked, int(self._offsets[sequence])
        past = total - new
        first = max(0, past + 1 - keys_seen(offset + past, window, chunked)) if window else 0
        rows = self._head_rows[:, None] + self._rows(sequence, np.arange(first, total))
        mask = None
        if self._at.causal and (total - first > new or (window and window < new)):
            seen = _visible(
                _distances(new, total - first, self._device), window, chunked, offset + first
            )
            mask = torch.where(seen, 0.0, -math.inf)
        return _Chunk(slice(start, start + new), self._tensor(rows), mask, offset + first)
