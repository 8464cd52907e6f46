"""The one allocation that holds every page, and how large it may be."""

import os
from collections.abc import Sequence
from contextlib import suppress
from math import isfinite, prod

import numpy as np
import torch

from clikart_plugins.errors import CacheError, CacheFullError, require_whole
from clikart_plugins.state import LayerSpec, RecurrentSpec, Spec
from clikart_trt.cache.host.arena import slack
from clikart_trt.cache.host.groups import RowGroup
from clikart_trt.cache.snapshot import FP8, Scales, fp8_scale

DEFAULT_SHARE = {"cuda": 0.8, "cpu": 0.5}
STATE_SLOTS = 5
"""By default, for each sequence: the two that it steps between, and a few checkpoints."""
COPY_BYTES = 32 << 20
"""A copy between pages goes through a temporary, which this bounds."""


def budget(
    groups: Sequence[RowGroup],
    device: torch.device,
    *,
    max_sequences: int,
    max_seq_len: int,
    num_blocks: int | None,
    memory_bytes: int | None,
    memory_fraction: float | None,
    reserve_bytes: int,
) -> int:
    """The bytes that pages may fill, from whichever of the three limits is given."""
    if sum(limit is not None for limit in (num_blocks, memory_bytes, memory_fraction)) > 1:
        raise CacheError("Give only one of num_blocks, memory_bytes and memory_fraction.")
    if num_blocks is not None:
        require_whole("num_blocks", num_blocks, 1)
        states = STATE_SLOTS * min(max_sequences, num_blocks)
        pages = {"paged": num_blocks, "continuous": max_sequences, "recurrent": states}
        return int(sum(g.page_bytes * pages[g.spec.layout] for g in groups))
    if memory_bytes is not None:
        require_whole("memory_bytes", memory_bytes, 1)
        return int(memory_bytes) - slack(groups)
    if memory_fraction is not None and not 0 < memory_fraction <= 1:
        raise CacheError(f"memory_fraction must be above 0 and at most 1, not {memory_fraction}.")
    share = memory_fraction or DEFAULT_SHARE[device.type]
    allowed = int(share * max(0, _free_memory(device) - reserve_bytes)) - slack(groups)
    if memory_fraction is not None:
        return allowed
    each = (
        g.page_bytes * (STATE_SLOTS if g.recurrent else g.pages_for(max_seq_len)) for g in groups
    )
    return min(allowed, max_sequences * sum(each))


def _free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def allocate(groups: Sequence[RowGroup], capacity: int, device: torch.device) -> list[torch.Tensor]:
    """Each group's view of the whole arena, as uint8:
    `[pages, layers, 2, kv_heads, page_tokens, head_dim * itemsize]`, or for recurrent state
    `[pages, 1, page_bytes]`."""
    least = sum(group.page_bytes for group in groups)
    if capacity < least:
        raise CacheFullError(
            f"The cache's memory budget leaves {max(capacity, 0):,} bytes, and one token "
            f"needs {least:,}. Give it more memory.",
            least,
            max(capacity, 0),
        )
    size = capacity + slack(groups)
    try:
        memory = torch.empty(size, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        raise CacheFullError(
            f"Cannot allocate a cache of {size:,} bytes on {device}. Give it less memory.", size
        ) from error
    return [
        memory[: size - size % g.page_bytes].view(size // g.page_bytes, *_page_shape(g), -1)
        for g in groups
    ]


def _page_shape(group: RowGroup) -> tuple[int, ...]:
    if isinstance(group.spec, RecurrentSpec):
        return (1,)
    return len(group.layers), 2, group.spec.kv_heads, group.page_tokens


def state_views(raw: torch.Tensor, layers: Sequence[Spec]) -> dict[int, torch.Tensor]:
    """Each recurrent layer's `[slots, *shape]`, in the recurrent group's view of the arena."""
    specs = {i: spec for i, spec in enumerate(layers) if isinstance(spec, RecurrentSpec)}
    parts = raw[:, 0].split([spec.slot_bytes for spec in specs.values()], dim=1)
    return {
        layer: part.view(torch.float32)[:, : prod(spec.shape)].view(-1, *spec.shape)
        for (layer, spec), part in zip(specs.items(), parts, strict=True)
    }


def copy_pages(raw: torch.Tensor, sources: np.ndarray, targets: np.ndarray, tokens: int) -> None:
    """Copies the first `tokens` tokens of pages, on the current stream."""
    raw = raw[..., :tokens, :]
    at_once = COPY_BYTES // raw[0].numel()
    if at_once < 2 or len(sources) == 1:
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            raw[target].copy_(raw[source])
        return
    # A blocking upload would make the host wait for the step that is running.
    pairs = torch.from_numpy(np.stack([sources, targets])).to(raw.device, non_blocking=True)
    for source_part, target_part in pairs.split(at_once, dim=1):
        raw[target_part] = raw[source_part]


def layer_scales(
    dtype: torch.dtype, kv_amax: Sequence[tuple[float, float]], specs: Sequence[Spec]
) -> list[Scales]:
    if dtype != FP8:
        return [(1.0, 1.0)] * len(specs)
    layers = sum(isinstance(spec, LayerSpec) for spec in specs)
    if len(kv_amax) != layers or not all(isfinite(a) for pair in kv_amax for a in pair):
        raise CacheError(
            f"An FP8 cache needs kv_amax: the largest |key| and |value| of each of its {layers} "
            "attention layers. A bundle's manifest has them."
        )
    scales, pairs = [], iter(kv_amax)
    for spec in specs:
        keys, values = next(pairs) if isinstance(spec, LayerSpec) else (0.0, 0.0)
        if isinstance(spec, LayerSpec) and spec.latent:  # Its halves are one row, with one scale.
            keys = values = max(keys, values)
        scales.append((fp8_scale(keys), fp8_scale(values)))
    return scales


def checked_device(asked: str | torch.device) -> torch.device:
    with suppress(RuntimeError):  # torch knows no such name
        device = torch.device(asked)
        if device.type == "cpu" or (device.type == "cuda" and torch.cuda.is_available()):
            return device
    raise CacheError(f"There is no device '{asked}' here. Use 'cpu', or a CUDA GPU.")
