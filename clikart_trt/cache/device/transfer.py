"""Copies one row's keys and values out of its pages, and into them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from clikart_trt.cache.host.tables import PageTable
from clikart_trt.cache.snapshot import LayerSnapshot, Scales, StateSnapshot


def read_row(
    raw: torch.Tensor,
    table: PageTable,
    row: int,
    length: int,
    dtype: torch.dtype,
    scales: Sequence[Scales],
) -> dict[int, LayerSnapshot]:
    """The group's layers, in host memory that is pinned if the pool is on a GPU."""
    start = int(table.starts[row])
    pages = torch.from_numpy(table.held(row, length)).to(raw.device)
    skipped = start % table.size
    layers = {}
    # Layer by layer, as the device may have no room for a second copy of the whole sequence.
    for i, layer in enumerate(table.group.layers):
        gathered = raw[:, i, :, :, :length].permute(1, 2, 0, 3, 4).index_select(2, pages)
        tokens = gathered.flatten(2, 3)[:, :, skipped : skipped + length - start]
        host = torch.empty(tokens.shape, dtype=torch.uint8, pin_memory=raw.is_cuda)
        layers[layer] = LayerSnapshot(start, host.copy_(tokens).view(dtype), scales[layer])
    return layers


def read_state(states: torch.Tensor, slot: int, length: int) -> StateSnapshot:
    """One layer's state, in host memory that is pinned if the pool is on a GPU."""
    host = torch.zeros(states.shape[1:], dtype=states.dtype, pin_memory=states.is_cuda)
    return StateSnapshot(host.copy_(states[slot]) if length else host)


def write_row(
    raw: torch.Tensor,
    table: PageTable,
    row: int,
    length: int,
    layers: Mapping[int, LayerSnapshot],
    wanted: np.ndarray,
    dtype: torch.dtype,
    scales: Sequence[Scales],
) -> None:
    """Fills those of the row's pages whose indices are `wanted`."""
    if not len(wanted):
        return
    start = int(table.starts[row])
    held = table.held(row, length)
    sources, pages = torch.from_numpy(np.stack([wanted, held[wanted]])).to(raw.device)
    skipped, size = start % table.size, min(table.size, length)
    _, _, _, heads, _, width = raw.shape
    # Zeros before a window's first key: kernels mask those keys, but 0 x NaN is NaN.
    padded = raw.new_zeros(2, heads, len(held) * size, width)
    by_page = padded.view(2, heads, len(held), size, width).permute(2, 0, 1, 3, 4)
    for i, layer in enumerate(table.group.layers):
        stored = layers[layer].between(start, length).stored_as(dtype, scales[layer])
        padded[:, :, skipped : skipped + length - start] = stored.contiguous().view(torch.uint8)
        raw[pages, i, :, :, :size] = by_page[sources]
