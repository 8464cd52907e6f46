"""The concat layout's sequences, and the runs of the graph that one step takes."""

from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from clikart_plugins.indices import HostIndices, StepIndices
from clikart_trt.bundle.manifest import Manifest
from clikart_trt.cache.base import Cache, EncoderOutputs
from clikart_trt.cache.concat.batching import Batching, Chunk
from clikart_trt.cache.concat.buffers import Batch, SwapBuffers
from clikart_trt.cache.concat.encoder import batched
from clikart_trt.cache.encoder import Encoded, Encoder, EncoderInputs
from clikart_trt.cache.host.arrays import NOTHING, Ints
from clikart_trt.cache.host.digests import root_digest
from clikart_trt.cache.host.sequences import Pending, require_shorter
from clikart_trt.cache.host.stats import CacheStats
from clikart_trt.cache.snapshot import LayerSnapshot, Snapshot
from clikart_trt.tokens import Tokens


class Run(NamedTuple):
    """One rectangular batch. Its spare lines repeat the last sequence, and its spare columns that
    sequence's last token."""

    tokens: np.ndarray
    """`[batch, new]` indices into the step's packed tokens."""
    positions: np.ndarray
    """`[batch, new]`."""
    real: np.ndarray
    """`[batch, total]` bool, false on padding."""
    sizes: dict[str, int]
    """Of the profiles' dimensions "batch", "new" and "past"."""
    tensors: dict[str, torch.Tensor]
    """The KV inputs and outputs and the encoder's inputs, by name."""
    repeats: bool
    """Whether its shapes are buckets, which later steps will have too."""


class ConcatCache(Cache):
    """Every sequence has room for `max_seq_len` tokens from the start, and shares nothing."""

    def __init__(
        self,
        manifest: Manifest,
        dtype: torch.dtype,
        device: torch.device,
        *,
        bucketed: bool,
        encoder: Encoder | None = None,
    ) -> None:
        """With `bucketed`, runs are padded to a few shapes where that changes no result."""
        limits, signature = manifest.limits, manifest.signature
        super().__init__(manifest.layers, limits.max_sequences, limits.max_seq_len, dtype, device)
        self._pairs = [(key.name, value.name) for key, value in signature.kv_pairs]
        self._batching = Batching.of(manifest, bucketed=bucketed)
        self._buffers = SwapBuffers(signature, self._batching, self.max_sequences, dtype, device)
        self.encoder_inputs = EncoderInputs(signature.inputs, manifest.encoder_len, encoder)
        self._encoded: dict[int, Encoded] = {}
        """By row."""
        self._encoder_feeds: WeakKeyDictionary[Batch, dict[str, torch.Tensor]] = WeakKeyDictionary()
        self._peak_bytes = 0

    def add_sequence(
        self,
        prompt: Ints | None = None,
        *,
        salt: str | bytes | None = None,
        encoder: EncoderOutputs | None = None,
    ) -> int:
        self._sequences.checked_prompt(prompt)
        self._sequences.require_row()
        source, encoded = self.encoder_inputs.checked(encoder), Encoded(0, {})
        if source is not None:
            encoded = self.encoder_inputs.encode(source)
            if source.given is encoded:  # The caller's tensors may be anywhere.
                inputs = self.encoder_inputs.inputs
                encoded = Encoded(
                    encoded.length, batched(inputs, [encoded], self.dtype, self.device)
                )
        handle = self._sequences.new_handle()
        self._encoded[self._sequences.seat(handle, 0)] = encoded
        return handle

    def truncate(self, handle: int, length: int) -> None:
        require_shorter(length, self.length(handle))
        row = self._sequences.row(handle)
        self._settle(row)
        self._sequences.lengths[row] = length

    def free(self, handle: int) -> None:
        row = self._sequences.row(handle)
        if self._pending:
            self._pending.freed += (row,)
        self._buffers.forget(row)
        self._sequences.unseat(handle)
        del self._encoded[row]

    def prepare_step(
        self, handles: Ints, counts: Ints, token_ids: Ints | None = None
    ) -> StepIndices:
        """The indices describe the step on the host: no graph reads them."""
        step = self._sequences.step(handles, counts)
        self._pending = Pending(step, step.checked_ids(token_ids))
        self._sequences.lengths[step.rows] = step.new
        arrays = (np.append(0, step.counts.cumsum()), step.new, step.old, step.rows)
        queries, keys, starts, slots = (array.astype(np.int32) for array in arrays)
        return StepIndices(
            torch.from_numpy(queries),
            torch.from_numpy(keys),
            torch.from_numpy(starts),
            torch.from_numpy(slots),
            None,
            int(keys.max()),
            HostIndices(queries, keys, starts, slots, None),
        )

    def runs(self) -> Iterator[Run]:
        """The pending step: in several batches where padding would be wrong or wasteful, and in
        several rounds where the graph fixes the tokens of a run. Run each before taking the next.
        """
        assert self._pending is not None
        step, batching = self._pending.step, self._batching
        # By row: the tokens in the buffers, those to reach, and position 0's packed index.
        held, goal = self._sequences.lengths.copy(), self._sequences.lengths
        held[step.rows] = step.old
        origin = np.zeros_like(held)
        origin[step.rows] = step.counts.cumsum() - step.new
        while rows := (held < goal).nonzero()[0].tolist():
            counts = np.minimum(goal - held, batching.fixed_new or self.max_seq_len)
            chunks = [Chunk(r, int(held[r]), int(counts[r]), self._encoded[r].length) for r in rows]
            groups = [[chunk.row for chunk in group] for group in batching.batches(chunks)]
            # A spare line costs a decode little, and a prefill as much as a real one.
            padded = max((g for g in groups if counts[g].max() == 1), key=len, default=None)
            for batch in self._buffers.arrange(groups, held, padded):
                run = self._run(batch, (origin + held)[batch.rows], counts[batch.rows])
                yield run
                self._buffers.swap(batch, run.sizes["new"])
            held += counts
        self._peak_bytes = max(self._peak_bytes, self._buffers.used_bytes)

    def _run(self, batch: Batch, firsts: np.ndarray, counts: np.ndarray) -> Run:
        """Gives line i the `counts[i]` packed tokens from `firsts[i]` on."""
        batching = self._batching
        past, new = batching.padded(batch.size, batch.width - min(batch.starts), int(counts.max()))
        if batching.pads_width:
            self._buffers.set_width(batch, past)
        lines = np.minimum(np.arange(batch.size), len(batch.rows) - 1)
        starts = np.array(batch.starts)[lines, None]
        columns = np.arange(batching.static_width or batch.width + new)
        if batch not in self._encoder_feeds:
            encoded = [self._encoded[batch.rows[line]] for line in lines]
            self._encoder_feeds[batch] = batched(
                self.encoder_inputs.inputs, encoded, self.dtype, self.device
            )
        return Run(
            firsts[lines, None] + np.minimum(np.arange(new), counts[lines, None] - 1),
            np.minimum(batch.width - starts + np.arange(new), self.max_seq_len - 1),
            (starts <= columns) & (columns < batch.width + new),
            {"batch": batch.size, "new": new, "past": batch.width},
            self._encoder_feeds[batch] | self._buffers.tensors(batch, new),
            batching.repeats(batch.size),
        )

    def fits(self, handles: Ints, counts: Ints) -> bool:
        """Any valid step does."""
        self._sequences.step(handles, counts)
        return True

    def commit(self, token_ids: Ints | Tokens | None = None) -> None:
        self._pending = None

    def rollback(self) -> None:
        """A present starts with its past, so only the lengths go back."""
        pending, self._pending = self._pending, None
        if pending:
            pending.rewind(self._sequences.lengths)

    @property
    def capacity_bytes(self) -> int:
        return self._buffers.capacity_bytes

    @property
    def free_bytes(self) -> int:
        return self.capacity_bytes - self.bytes_needed(int(self._sequences.lengths.sum()))

    def bytes_needed(self, length: int, chunk: int | None = None) -> int:
        return self._buffers.token_bytes * length

    def stats(self) -> CacheStats:
        """Used bytes count both buffers, and padding."""
        return CacheStats(
            capacity_bytes=self.capacity_bytes,
            used_bytes=self._buffers.used_bytes,
            peak_bytes=self._peak_bytes,
            sequences=len(self._sequences.row_of),
        )

    def _set_peak(self, size: int) -> None:
        self._peak_bytes = size

    def check_integrity(self) -> None:
        self._buffers.check(self._sequences.lengths)

    def snapshot(self, handle: int) -> Snapshot:
        """Of the self-attention keys and values."""
        length, layers = self.length(handle), []
        for pair, spec in zip(self._held(handle), self._attention_only(), strict=True):
            keys, values = (t.reshape(spec.kv_heads, length, t.shape[-1]).cpu() for t in pair)
            layers.append(LayerSnapshot.of(0, keys, values, spec))
        return Snapshot(length, tuple(layers), NOTHING, root_digest(None))

    def _admit(self, snapshot: Snapshot, *, encoder: EncoderOutputs | None = None) -> int:
        snapshot.require_suits(self.layers, self.max_seq_len)
        handle = self.add_sequence(encoder=encoder)
        self._sequences.lengths[self._sequences.row(handle)] = snapshot.length
        for pair, layer in zip(self._held(handle), snapshot.attention_layers.values(), strict=True):
            for target, source in zip(pair, layer.read(self.dtype), strict=True):
                target.copy_(source.reshape(target.shape))
        return handle

    def _held(self, handle: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each layer's keys and values, as views of the buffers."""
        row = self._sequences.row(handle)
        if not any(row in batch.rows for batch in self._buffers.batches):
            self._buffers.arrange([[row]], self._sequences.lengths)
        held = self._buffers.held(row, self.length(handle))
        return [(held[key], held[value]) for key, value in self._pairs]
