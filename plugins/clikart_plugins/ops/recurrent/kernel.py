"""Launches the recurrent ops' Triton kernels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from clikart_plugins.cuda.addresses import on_stream, tensor_at
from clikart_plugins.cuda.triton_modules import import_kernels
from clikart_plugins.ops.recurrent.params import (
    CausalConvParams,
    LinearAttentionParams,
    RecurrentOp,
    SelectiveScanParams,
)
from clikart_plugins.state import STATE_COLUMNS

if TYPE_CHECKING:
    from clikart_plugins.indices import IndexAddresses, StepIndices
    from clikart_plugins.state import StatePool

SMALLEST_TILE = 16
"""Of each side of a product."""
CHUNK = 32
WARP = 32
PREFILL_PROGRAMS = 2048
"""Enough to fill any GPU."""


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]

    def __call__(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.constants)


class _Step(NamedTuple):
    """What the kernels take after an op's own tensors."""

    states: Tensor
    starts: Tensor
    table: Tensor
    sequences: int
    tokens: int


class KernelRecurrent:
    """All ops of one kind. Their grids follow from the padded step's size alone."""

    def __init__(
        self,
        ops: Sequence[RecurrentOp],
        pools: Sequence[StatePool],
        *,
        dtype: torch.dtype,
        max_tokens: int,
        weights: Sequence[Mapping[str, Tensor]] = (),
    ) -> None:
        for op in ops:
            op.check_supported()
        self._ops, self._pools, self._weights, self._dtype = ops, pools, weights, dtype
        self._device = pools[0].states.device
        self._max_sequences = len(pools[0].indices.kvcache_start)
        self._scanned = {"SEQUENCES": _tile(self._max_sequences, WARP)}
        self._kernels = import_kernels(f"{__package__}.triton_kernels")
        self._decode = False
        sizes = [op.heads * _chunk(op) for op in ops if isinstance(op, LinearAttentionParams)]
        size = max(max_tokens, self._max_sequences) * max(sizes, default=0)
        self._workspace = [torch.empty(size, dtype=dtype, device=self._device) for _ in range(2)]

    def plan(self, step: StepIndices) -> None:
        self._decode = bool(np.diff(step.host.cu_seqlens_q).max() <= 1)

    def run(self, layer: int, *tensors: Tensor) -> None:
        for launch in self.launches(layer, tensors):
            launch()

    def enqueue(self, layer: int, tokens: int, *arguments: Any) -> None:
        *addresses, stream = arguments
        indices: IndexAddresses = addresses.pop()
        shapes, sequences = self._ops[layer].input_shapes, min(tokens, self._max_sequences)
        tensors = [
            tensor_at(address, (tokens, *shape), self._dtype, self._device)
            for address, shape in zip(addresses, [*shapes, shapes[0]], strict=True)
        ]
        starts = tensor_at(indices.cu_seqlens_q, [sequences + 1], torch.int32, self._device)
        table = tensor_at(
            indices.kvcache_start, [sequences, STATE_COLUMNS], torch.int32, self._device
        )
        with on_stream(stream, self._device):
            for launch in self.launches(layer, tensors, (starts, table)):
                launch()

    def launches(
        self, layer: int, tensors: Sequence[Tensor], indices: tuple[Tensor, Tensor] | None = None
    ) -> Iterator[Launch]:
        """`tensors` are the op's inputs and output. `indices` stand for the pool's own."""
        op, pool, tokens = self._ops[layer], self._pools[layer], len(tensors[0])
        indices = indices or (pool.indices.cu_seqlens_q, pool.indices.kvcache_start)
        step = _Step(pool.states, *indices, min(tokens, self._max_sequences), tokens)
        if isinstance(op, LinearAttentionParams):
            yield from self._attend(op, tensors, step)
            return
        tensors = [*tensors, *(self._weights[layer][name] for name in op.weights)]
        if isinstance(op, CausalConvParams):
            yield self._convolve(op, tensors, step)
        else:
            assert isinstance(op, SelectiveScanParams)
            yield from self._scan(op, tensors, step)

    def _convolve(self, op: CausalConvParams, tensors: Sequence[Tensor], step: _Step) -> Launch:
        rows, columns = (1, 512) if self._decode else (16, 128)
        constants = {
            "SLOT": step.states.stride(0),
            "CHANNELS": op.channels,
            "TAPS": op.taps,
            "DILATION": op.dilation,
            "SILU": op.silu,
            "ROWS": rows,
            "COLUMNS": columns,
        }
        grid = (_tiles(step.tokens, rows), _tiles(op.channels, columns))
        return Launch(self._kernels.convolve, grid, (*tensors, *step), constants | self._scanned)

    def _scan(
        self, op: SelectiveScanParams, tensors: Sequence[Tensor], step: _Step
    ) -> Iterator[Launch]:
        columns = _tile(op.size, 1)
        sizes = {"SLOT": step.states.stride(0), "CHANNELS": op.channels, "SIZE": op.size}
        sizes["COLUMNS"] = columns
        rows = min(512 // columns, _tile(op.channels))
        grid = (_tiles(op.channels, rows), step.sequences + 1)
        yield Launch(self._kernels.scan_decode, grid, (*tensors, *step), sizes | {"ROWS": rows})
        if self._decode:
            return
        # Programs of one warp, with four values of the state a thread: a prompt's 8,192 channels
        # make 1,024 of them.
        rows = min(max(4 * WARP // columns, 1), WARP)
        tiles = _tiles(op.channels, rows)
        yield Launch(
            self._kernels.scan_prefill,
            (tiles, _side_by_side(step, tiles)),
            (*tensors, *step[:-1]),
            sizes | self._scanned | {"ROWS": rows, "CHUNK": CHUNK, "num_warps": 1},
        )

    def _attend(
        self, op: LinearAttentionParams, tensors: Sequence[Tensor], step: _Step
    ) -> Iterator[Launch]:
        v, q, k, decay, beta, out = tensors
        columns, chunk = min(_tile(op.value_dim), 32), _chunk(op)
        keys = {
            "HEADS": op.heads,
            "KEY_HEADS": op.key_heads,
            "KEY": op.key_dim,
            "DELTA": op.delta,
            "PER_KEY": op.decay_per_key,
            "ROWS": _tile(op.key_dim),
        }
        sizes = keys | {"SLOT": step.states.stride(0), "VALUE": op.value_dim, "COLUMNS": columns}
        plane = (_tiles(op.value_dim, columns), op.heads)
        yield Launch(
            self._kernels.decode, (*plane, step.sequences + 1), (*tensors, *step, op.scale), sizes
        )
        if self._decode:
            return
        # Each sequence of two tokens or more may end in a partial chunk.
        chunks = min(step.tokens // chunk + step.sequences, step.tokens // 2)
        yield Launch(
            self._kernels.prepare,
            (chunks, op.heads),
            (q, k, decay, beta, *self._workspace, step.starts, step.sequences),
            keys | self._scanned | {"CHUNK": chunk},
        )
        yield Launch(
            self._kernels.prefill,
            (*plane, _side_by_side(step, plane[0] * plane[1])),
            (v, q, k, decay, out, *self._workspace, *step[:-1], op.scale),
            sizes | self._scanned | {"CHUNK": chunk, "num_stages": 2},
        )


def _side_by_side(step: _Step, programs: int) -> int:
    """How many prefills run at once, with so many programs each. The others follow in the same
    programs. With programs for every sequence, most would start only to find a decode."""
    return min(step.sequences, _tiles(PREFILL_PROGRAMS, programs))


def _chunk(op: LinearAttentionParams) -> int:
    """With a decay for each key, `prepare` loops over the chunk."""
    return SMALLEST_TILE if op.decay_per_key else CHUNK


def _tile(size: int, least: int = SMALLEST_TILE) -> int:
    return max(1 << (size - 1).bit_length(), least)


def _tiles(size: int, tile: int) -> int:
    return -(-size // tile)
