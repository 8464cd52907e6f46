"""What the runner and the scheduler may ask of a cache, in any layout."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import torch

from clikart_plugins.errors import CacheError
from clikart_plugins.state import LayerSpec, Spec
from clikart_trt.cache.encoder import EncoderInput, EncoderInputs
from clikart_trt.cache.host.digests import root_digest
from clikart_trt.cache.host.sequences import Pending, Sequences
from clikart_trt.cache.snapshot import FP8, Past, Snapshot
from clikart_trt.tokens import Tokens

if TYPE_CHECKING:
    from transformers import DynamicCache

    from clikart_plugins.indices import StepIndices
    from clikart_trt.cache.host.arrays import Ints
    from clikart_trt.cache.host.stats import CacheStats

EncoderOutputs = Mapping[str, torch.Tensor | np.ndarray] | EncoderInput
"""By name and for a batch of one: the input of the bundle's encoder, or else the decoder's
cross-attention keys and values and other encoder inputs."""


class Cache(ABC):
    """A call that raises changes nothing. One thread may use a cache at a time."""

    can_fork = False
    prefix_reuse = False
    encoder_inputs = EncoderInputs((), None)

    def __init__(
        self,
        layers: Sequence[Spec],
        max_sequences: int,
        max_seq_len: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._sequences = Sequences(max_sequences, max_seq_len)
        self._pending: Pending | None = None
        self.layers = tuple(layers)
        self._own_layers = tuple(s for s in layers if not getattr(s, "encoder_len", None))
        """Those that the decoder writes: all but cross-attention's, which come last."""
        self.recomputes: Callable[[Snapshot], bool] = lambda snapshot: False
        """Whether the model gives a snapshot's keys for its tokens. A runtime sets it."""
        self.turn_ends: Sequence[int] = ()
        """The ids that end a chat's messages. An engine sets them."""
        self.max_sequences = max_sequences
        self.max_seq_len = max_seq_len
        self.dtype = dtype
        self.device = device

    # Sequences

    @abstractmethod
    def add_sequence(
        self,
        prompt: Ints | None = None,
        *,
        salt: str | bytes | None = None,
        encoder: EncoderOutputs | None = None,
    ) -> int:
        """A new handle. The sequence starts with the longest cached prefix of `prompt` that leaves
        a token to compute, so feed it `prompt[cache.length(handle):]`. It may hold embeddings, as
        the tokens of `Runtime.step` do.

        Only sequences with the same `salt` and `encoder` reuse one another's keys.
        """

    def length(self, handle: int) -> int:
        """Tokens so far, those of a pending step included."""
        return int(self._sequences.lengths[self._sequences.row(handle)])

    def lengths(self, handles: Ints) -> np.ndarray:
        return self._sequences.lengths[self._sequences.rows(handles)]

    @abstractmethod
    def truncate(self, handle: int, length: int) -> None:
        """Keeps the first `length` tokens. Under a window, the last step's can always go.

        Recurrent state goes back only to a length that `rewind_point` gives.
        """

    def rewind_point(self, handle: int, length: int) -> int:
        """The greatest length up to `length` for which the sequence's recurrent state is at hand:
        its own, that before its last step, a cached checkpoint's, or 0. `length` if it has none."""
        return length

    @abstractmethod
    def free(self, handle: int) -> None:
        """Ends a sequence. It drops out of a pending step, which stays pending for the others."""

    # Steps

    @abstractmethod
    def prepare_step(
        self, handles: Ints, counts: Ints, token_ids: Ints | None = None
    ) -> StepIndices:
        """Makes room for `counts[i]` new tokens of `handles[i]`, and advances the lengths.

        Commits the step before. `token_ids` are the new tokens end to end; without them, here or
        at `commit`, these sequences' later blocks are not reused. The result is valid until the
        next call.
        """

    @abstractmethod
    def fits(self, handles: Ints, counts: Ints) -> bool:
        """Whether `prepare_step` would find the memory. Changes nothing."""

    @property
    def positions(self) -> np.ndarray:
        """`[T]` int32: the position of each token of the pending step."""
        if not self._pending:
            raise CacheError("No step is pending. Call prepare_step first.")
        step = self._pending.step
        return (step.old if step.decode else step.token_places()[1]).astype(np.int32)

    @abstractmethod
    def commit(self, token_ids: Ints | Tokens | None = None) -> None:
        """Records that the pending step ran, which makes the blocks that it filled reusable."""

    @abstractmethod
    def rollback(self) -> None:
        """Undoes the pending step, whatever part of it ran."""

    def _settle(self, row: int) -> None:
        """Building on a row's pending tokens says that their step ran."""
        if self._pending and self._pending.holds(row):
            self.commit()

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Sequences that begin and end inside the block leave no prefix, and no peak in `stats`."""
        reuse, self.prefix_reuse = self.prefix_reuse, False
        peak = self.stats().peak_bytes
        try:
            yield
        finally:
            self.prefix_reuse = reuse
            self._set_peak(peak)

    @abstractmethod
    def _set_peak(self, size: int) -> None: ...

    # Out of the cache and back

    @abstractmethod
    def snapshot(self, handle: int) -> Snapshot:
        """A copy of the sequence in host memory."""

    @abstractmethod
    def _admit(self, snapshot: Snapshot, *, encoder: EncoderOutputs | None = None) -> int:
        """A new sequence with the snapshot's keys."""

    def to_past_key_values(self, handle: int, dtype: torch.dtype | None = None) -> DynamicCache:
        """A copy for transformers, on the cache's device. FP8 comes as float32 unless told."""
        dtype = dtype or (torch.float32 if self.dtype == FP8 else self.dtype)
        layers = self._attention_only()
        return self.snapshot(handle).to_past_key_values(layers, dtype, self.device)

    def from_past_key_values(
        self,
        past: Past,
        token_ids: Ints | None = None,
        *,
        salt: str | bytes | None = None,
        encoder: EncoderOutputs | None = None,
    ) -> int:
        """A new sequence from transformers' cache of one sequence. With its `token_ids`, other
        prompts may reuse it."""
        ids = None if token_ids is None else self._sequences.checked_prompt(token_ids)
        ids = None if isinstance(ids, Tokens) else ids  # A snapshot names no embeddings.
        snapshot = Snapshot.from_past_key_values(
            past, self._attention_only(), ids, root_digest(salt)
        )
        return self._admit(snapshot, encoder=encoder)

    def _attention_only(self) -> list[LayerSpec]:
        layers = [spec for spec in self._own_layers if isinstance(spec, LayerSpec)]
        if len(layers) < len(self._own_layers):
            raise CacheError(
                "This model has recurrent state, which does not convert to or from transformers' "
                "cache. Use save and load, or offload and restore."
            )
        return layers

    def fork(self, handle: int) -> int:
        _packed_only()

    def offload(self, handle: int) -> None:
        _packed_only()

    def restore(self, handle: int) -> None:
        _packed_only()

    def save(self, handle: int, path: str | os.PathLike[str]) -> None:
        _packed_only()

    def load(self, path: str | os.PathLike[str]) -> int:
        _packed_only()

    # Memory

    @property
    @abstractmethod
    def capacity_bytes(self) -> int: ...

    @property
    @abstractmethod
    def free_bytes(self) -> int:
        """Reusable prefixes count as free."""

    @property
    def used_bytes(self) -> int:
        return self.capacity_bytes - self.free_bytes

    @property
    def free_sequences(self) -> int:
        return len(self._sequences.free_rows)

    @abstractmethod
    def bytes_needed(self, length: int, chunk: int | None = None) -> int:
        """The most that one sequence holds on its way to `length`, in steps of `chunk` tokens."""

    @abstractmethod
    def stats(self) -> CacheStats: ...

    @abstractmethod
    def check_integrity(self) -> None:
        """Raises, with the counts, if memory is leaked, owned twice or wrongly indexed."""


def _packed_only() -> NoReturn:
    raise CacheError(
        "The concat layout has no fork, prefix reuse, offload or saved sequences. "
        "Build the model with --layout paged."
    )
