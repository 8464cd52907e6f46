"""Moves each sequence's encoder keys into the cross-attention row groups, and out again."""

from collections.abc import Sequence

import numpy as np
import torch

from clikart_plugins.errors import CacheError
from clikart_plugins.state import LayerSpec, Spec
from clikart_trt.cache.device.step_buffer import StepBuffer
from clikart_trt.cache.device.transfer import read_row, write_row
from clikart_trt.cache.encoder import EncoderInput, EncoderInputs
from clikart_trt.cache.host.allocator import Allocator
from clikart_trt.cache.host.cross import CrossTable
from clikart_trt.cache.snapshot import LayerSnapshot, Scales


class CrossKeys:
    """Of a model with no cross-attention, every method does nothing."""

    def __init__(
        self,
        layers: Sequence[Spec],
        allocator: Allocator,
        buffer: StepBuffer,
        memory: Sequence[torch.Tensor],
        dtype: torch.dtype,
        scales: Sequence[Scales],
    ) -> None:
        self.layers = [index for index, spec in enumerate(layers) if spec.encoder_len]
        self.specs = [s for s in layers if isinstance(s, LayerSpec) and s.encoder_len]
        self._allocator, self._buffer, self._dtype, self._scales = allocator, buffer, dtype, scales
        self._groups = [
            (g, table, memory[g])
            for g, table in enumerate(allocator.tables)
            if isinstance(table, CrossTable)
        ]

    def add(self, row: int, root: bytes, source: EncoderInput, inputs: EncoderInputs) -> None:
        """Gives an empty row the keys of `source`. The encoder runs only if they are not cached,
        and not if they are known not to fit. After an error, call `drop`."""
        if source.length is None or not isinstance(source.given, torch.Tensor):
            self.write(row, root, inputs.by_layer(inputs.encode(source), self.specs))
        elif any(map(len, new := self._claim(row, root, source.length))):
            self._fill(row, new, inputs.by_layer(inputs.encode(source), self.specs))

    def write(self, row: int, root: bytes, layers: Sequence[LayerSnapshot]) -> None:
        """As `add`, with each cross layer's keys at hand."""
        if layers:
            self._fill(row, self._claim(row, root, layers[0].stored.shape[2]), layers)

    def require_suits(self, layers: Sequence[LayerSnapshot]) -> None:
        """Of a saved sequence. It may have none, if they come from its encoder's input."""
        length = layers[0].stored.shape[2] if layers else 0
        wanted = [
            (2, spec.kv_heads, min(length, spec.encoder_len or 0), spec.head_dim)
            for spec in self.specs
        ]
        if layers and [layer.stored.shape for layer in layers] != wanted:
            raise CacheError(
                f"The sequence's {length} encoder positions do not suit this model's "
                "cross-attention, or exceed its --encoder-len."
            )

    def read(self, row: int) -> tuple[LayerSnapshot, ...]:
        found: dict[int, LayerSnapshot] = {}
        for _, table, raw in self._groups:
            found |= read_row(raw, table, row, int(table.lengths[row]), self._dtype, self._scales)
        return tuple(found[layer] for layer in self.layers)

    def offer(self, row: int, root: bytes) -> None:
        for _, table, _ in self._groups:
            table.offer(row, root)

    def drop(self, row: int) -> None:
        for _, table, _ in self._groups:
            table.drop(row, self._allocator.tick())

    def _claim(self, row: int, root: bytes, length: int) -> list[np.ndarray]:
        """Returns which of the row's pages in each group are new."""
        found = [np.empty(0, np.int64) for _ in self._allocator.tables]
        for g, table, _ in self._groups:
            found[g] = table.find(table.page_digests(root, length))
        pages, new, moved = self._allocator.take(found)
        if moved:
            self._buffer.forget()
        for g, table, _ in self._groups:
            table.hold(row, length, pages[g])
        return new

    def _fill(self, row: int, new: list[np.ndarray], layers: Sequence[LayerSnapshot]) -> None:
        by_index = dict(zip(self.layers, layers, strict=True))
        for g, table, raw in self._groups:
            length = int(table.lengths[row])
            write_row(raw, table, row, length, by_index, new[g], self._dtype, self._scales)
