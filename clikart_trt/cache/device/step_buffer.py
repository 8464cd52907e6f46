"""The one buffer behind every `StepIndices`, and how a step's changes reach the device.

    | cu_seqlens_q | each group's [B] fields | patch | each paged group's table |

Every field starts at a multiple of 256 bytes. A table row is rewritten only when another sequence
takes it or its window moves, so a decode step costs the same at any context length.
"""

from collections.abc import Sequence

import numpy as np
import torch

from clikart_plugins.cuda.uploads import UploadRing
from clikart_plugins.indices import HostIndices, IndexBuffers, StepIndices
from clikart_plugins.state import STATE_COLUMNS
from clikart_trt.cache.host.arrays import NOTHING
from clikart_trt.cache.host.sequences import Growth
from clikart_trt.cache.host.states import StateTable
from clikart_trt.cache.host.tables import PageTable, TableChange

ALIGNMENT = 64
"""In int32 words."""
SMALL_TABLE = 8192
"""Words. Sending a table this small costs less than launching the kernel that patches it."""
PATCH_SHARE = 4
"""A patch sends two words per cell and scatters them. Past a quarter, the table goes whole."""
_ONE = np.array(1, np.int32)
_Changed = list[tuple[int, np.ndarray, np.ndarray]]
"""Groups, each with lines and columns of its table."""


def shares_host_memory(device: torch.device) -> bool:
    return device.type == "cpu"


class StepBuffer:
    def __init__(
        self,
        tables: Sequence[PageTable],
        group_of_layer: tuple[int, ...],
        max_sequences: int,
        device: torch.device,
    ):
        self._tables = tables
        self._group_of_layer = group_of_layer

        end = 0

        def field(words: int) -> slice:
            nonlocal end
            start = end
            end += -(-words // ALIGNMENT) * ALIGNMENT
            return slice(start, start + words)

        queries = field(max_sequences + 1)
        vectors = [[field(max_sequences) for _ in range(3)] for _ in tables]
        for table, fields in zip(tables, vectors, strict=True):
            if not table.group.paged:
                fields.append(
                    field(max_sequences * (STATE_COLUMNS if table.group.recurrent else 1))
                )
        cells = sum(max_sequences * t.width for t in tables if t.group.paged)
        self._patch_start = field(2 * (cells // PATCH_SHARE)).start
        self._tables_start = end
        starts = [
            field(max_sequences * table.width) if table.group.paged else fields[3]
            for table, fields in zip(tables, vectors, strict=True)
        ]
        self._table_starts = [start.start for start in starts]

        memory = np.zeros(end + ALIGNMENT, np.int32)
        self._host = memory[-memory.ctypes.data // 4 % ALIGNMENT :][:end]
        self._device = torch.from_numpy(self._host)
        self._ring: UploadRing | None = None
        if not shares_host_memory(device):
            self._device = self._device.to(device, copy=True)
            self._ring = UploadRing(self._device)

        self._queries = self._host[queries]
        device_queries = self._device[queries]
        self.buffers: list[IndexBuffers] = []
        self._host_buffers: list[tuple[np.ndarray, ...]] = []
        for table, (keys, slots, offsets, *_), start in zip(tables, vectors, starts, strict=True):
            shape = (
                (max_sequences, -1)
                if table.group.paged or table.group.recurrent
                else (max_sequences,)
            )
            parts = (keys, start, slots, offsets)
            on_device, on_host = [self._device[p] for p in parts], [self._host[p] for p in parts]
            on_device[1], on_host[1] = on_device[1].view(shape), on_host[1].reshape(shape)
            self.buffers.append(IndexBuffers(device_queries, *on_device))
            self._host_buffers.append(tuple(on_host))

        self._shown = np.full(max_sequences, -1)
        """The row whose pages each line of the tables shows."""
        self._last_rows = NOTHING
        self._last_decode = False
        self._last_groups: list[StepIndices] = []
        self._grows = [not table.group.spec.encoder_len for table in tables]
        self._views: dict[int, list[tuple[IndexBuffers, tuple[np.ndarray, ...]]]] = {}

    def forget(self, row: int | None = None) -> None:
        """Marks one row's table lines as outdated, or all."""
        self._shown[slice(None) if row is None else self._shown == row] = -1
        self._last_rows = NOTHING

    def fill(self, step: Growth, busy: np.ndarray, changes: Sequence[TableChange]) -> StepIndices:
        """Writes and uploads a step. `changes` are for its sequences `busy`, if any."""
        rows, batch = step.rows, len(step.rows)
        same_batch = rows is self._last_rows
        if same_batch and step.decode and self._last_decode and not changes:
            return self._publish(batch, self._one_token_on(), [])
        outdated = NOTHING
        if not same_batch:
            outdated = (self._shown[:batch] != rows).nonzero()[0]
            self._shown[:batch], self._shown[batch:] = rows, -1
            for keys, _, slots, offsets in self._host_buffers:
                keys[batch:] = slots[batch:] = offsets[batch:] = 0
        if not (same_batch and step.decode and self._last_decode):
            self._queries[1 : batch + 1] = step.counts.cumsum()
            self._queries[batch + 1 :] = step.tokens
        self._last_rows, self._last_decode = rows, step.decode

        views = self._views.get(batch) or self._make_views(batch)
        changed: _Changed = []
        groups = []
        for g, (table, (device, host)) in enumerate(zip(self._tables, views, strict=True)):
            queries, keys, start, slots, offsets = host
            paged, released = table.group.paged, False
            if table.slides:
                if len(outdated) or (changes and len(changes[g].passed)):
                    offsets[:] = table.starts[rows] // table.size * table.size
                released = bool(np.count_nonzero(offsets))
            keys[:] = step.new - offsets if released else table.served(rows, step.new)
            longest = int(keys[keys.argmax()])
            slotted = False
            if not paged:
                if isinstance(table, StateTable):
                    table.describe(rows, start)
                else:
                    start[:], slots[:], slotted = step.old, table.pages[rows, 0], True
            elif changes or len(outdated):
                cells = self._fill_table(g, rows, outdated, busy, changes, longest)
                changed += [(g, lines, columns) for lines, columns in cells]
            groups.append(
                StepIndices(
                    device.cu_seqlens_q,
                    device.cu_seqlens_k,
                    device.kvcache_start,
                    device.slot_ids if slotted else None,
                    device.kv_position_offset if released else None,
                    longest,
                    HostIndices(
                        queries,
                        keys,
                        start,
                        slots if slotted else None,
                        offsets if released else None,
                    ),
                )
            )
        return self._publish(batch, groups, changed)

    def _one_token_on(self) -> list[StepIndices]:
        """The last step's groups, where each of its sequences decodes again in the same pages."""
        groups = []
        for g, last in enumerate(self._last_groups):
            host = last.host
            if grows := self._grows[g]:
                np.add(host.cu_seqlens_k, _ONE, host.cu_seqlens_k)
            if host.slot_ids is not None:
                np.add(host.kvcache_start, _ONE, host.kvcache_start)
            groups.append(_like(last, last.max_seqlen_k + grows))
        return groups

    def _publish(self, batch: int, groups: list[StepIndices], changed: _Changed) -> StepIndices:
        if self._ring:
            self._upload(self._ring, batch, changed)
        self._last_groups, first = groups, groups[0]
        if len(groups) == 1:
            return first
        return _like(first, first.max_seqlen_k, tuple(groups), self._group_of_layer)

    def _make_views(self, batch: int) -> list[tuple[IndexBuffers, tuple[np.ndarray, ...]]]:
        """The buffers' leading rows. Slicing a tensor is slow, so each batch size does it once."""
        queries = self.buffers[0].cu_seqlens_q[: batch + 1]
        host_queries = self._queries[: batch + 1]
        self._views[batch] = [
            (
                IndexBuffers(queries, *(tensor[:batch] for tensor in device[1:])),
                (host_queries, *(array[:batch] for array in host)),
            )
            for device, host in zip(self.buffers, self._host_buffers, strict=True)
        ]
        return self._views[batch]

    def _fill_table(
        self,
        g: int,
        rows: np.ndarray,
        outdated: np.ndarray,
        busy: np.ndarray,
        changes: Sequence[TableChange],
        longest: int,
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Updates a paged group's table. Returns the changed lines and columns, to broadcast."""
        table = self._tables[g]
        _, shown, _, offsets = self._host_buffers[g]
        changed = []
        if changes:
            change = changes[g]
            for cells, pages in (
                (change.added, change.added.pages),
                (change.copied, change.copies),
            ):
                if len(pages):
                    lines, columns = busy[cells.at], cells.columns
                    if table.slides:
                        columns = columns - offsets[lines] // table.size
                    shown[lines, columns] = pages
                    changed.append((lines, columns))
            if len(change.passed.at):
                moved = busy[change.passed.at]
                many = len(outdated) or len(moved) > len(busy)
                outdated = np.union1d(outdated, moved) if many else moved
        if len(outdated):
            used = table.group.pages_for(longest)
            first = offsets[outdated] // table.size
            shown[outdated, :used] = table.from_column[rows[outdated], first, :used]
            changed.append((outdated[:, None], np.arange(used)))
        return changed

    def _upload(self, ring: UploadRing, batch: int, changed: _Changed) -> None:
        """One copy of the `[B]` fields and the patch, and one for each table that goes whole."""
        whole, patches = [], []
        for g in {g for g, _, _ in changed}:
            start, width = self._table_starts[g], self._tables[g].width
            own = [(lines, columns) for group, lines, columns in changed if group == g]
            cells = sum(np.broadcast(*pair).size for pair in own)
            if batch * width <= SMALL_TABLE or cells * PATCH_SHARE > batch * width:
                whole.append((start, start + batch * width))
            else:
                patches += [(start + lines * width + columns).ravel() for lines, columns in own]
        places = np.concatenate(patches) if patches else NOTHING
        start, middle, stop = (self._patch_start + n * len(places) for n in range(3))
        if patches:
            self._host[start:middle] = places - self._tables_start
            self._host[middle:stop] = self._host[places]
        staged = ring.acquire()
        sent = [(0, stop), *whole]
        for first, last in sent:
            staged[first:last] = self._host[first:last]
        ring.send(*sent)
        if patches:
            device = self._device
            device[self._tables_start :].index_put_((device[start:middle],), device[middle:stop])


def _like(
    step: StepIndices,
    longest: int,
    groups: tuple[StepIndices, ...] = (),
    group_of_layer: tuple[int, ...] = (),
) -> StepIndices:
    """`dataclasses.replace` would take a tenth of a decode step's time."""
    return StepIndices(
        step.cu_seqlens_q,
        step.cu_seqlens_k,
        step.kvcache_start,
        step.slot_ids,
        step.kv_position_offset,
        longest,
        step.host,
        groups,
        group_of_layer,
    )
