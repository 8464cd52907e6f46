"""The one path of a step: prepare the cache, run the program, and commit or roll back."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import Lock, get_ident
from typing import TYPE_CHECKING

import numpy as np
import torch

from clikart_trt.backends.base import Backend, PackedBatch
from clikart_trt.bundle.signature import Signature
from clikart_trt.tokens import EMBEDDED, Tokens

if TYPE_CHECKING:
    from clikart_trt.cache import Cache
    from clikart_trt.cache.host.arrays import Ints
    from clikart_trt.specs import Limits

_NO_IDS = torch.empty(0, dtype=torch.int32)


class Step:
    """A step that the cache has prepared. Leaving its block commits it, or rolls it back."""

    def __init__(self, runner: Runner, handles: Ints, counts: Ints) -> None:
        self._runner = runner
        self._indices = runner.cache.prepare_step(handles, counts)
        self.positions = runner.cache.positions
        """`[T]` int32."""
        self.token_ids: Ints | Tokens | None = None
        """Set it before the block ends, or no later prompt can reuse these keys."""

    def __enter__(self) -> Step:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None:
            self._runner.cache.commit(self.token_ids)
        else:
            self._runner.cache.rollback()

    def batch(
        self, input_ids: torch.Tensor, logit_rows: np.ndarray, embeddings: np.ndarray | None = None
    ) -> PackedBatch:
        """`embeddings` are `[T, hidden]`, and count where an id is `EMBEDDED`."""
        rows = None if embeddings is None else torch.from_numpy(embeddings)
        if (table := self._runner.embedding_table) is not None:
            ids = input_ids.to(table.device)
            found = table.index_select(0, ids.clamp(min=0)).float()
            embedded = (ids == EMBEDDED)[:, None]
            rows = found if rows is None else rows.to(table.device).where(embedded, found)
        return PackedBatch(input_ids, self.positions, logit_rows, self._indices, rows)

    def run(
        self, input_ids: torch.Tensor, logit_rows: np.ndarray, embeddings: np.ndarray | None = None
    ) -> list[torch.Tensor]:
        """Queues the program. Returns its outputs, as `Backend.forward` does."""
        return self._runner.backend.forward(self.batch(input_ids, logit_rows, embeddings))

    def run_and_sample(
        self,
        entries: tuple[np.ndarray, np.ndarray],
        logit_rows: np.ndarray,
        embeddings: np.ndarray | None,
    ) -> list[torch.Tensor]:
        """`run`, on a backend whose `sampler` has the ids. See `PackedBatch.entries`."""
        rows = None if embeddings is None else torch.from_numpy(embeddings)
        batch = PackedBatch(_NO_IDS, self.positions, logit_rows, self._indices, rows, entries)
        return self._runner.backend.forward(batch)


class _Exclusive:
    """`Runner.exclusive`. Every step enters it, and a generator would be slower."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self._stream = stream
        self._lock, self._next_in_line = Lock(), Lock()
        self.inside: set[int] = set()

    def __enter__(self) -> None:
        locked = False
        try:
            self.inside.add(get_ident())
            with self._next_in_line:  # or a thread that steps in a loop would always win the lock
                locked = self._lock.acquire()
            if self._stream is not None:
                self._streaming = _on_stream(self._stream)
                self._streaming.__enter__()
        except BaseException:
            if locked:
                self._lock.release()
            self.inside.discard(get_ident())
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            if self._stream is not None:
                self._streaming.__exit__(None, None, None)
        finally:
            self._lock.release()
            self.inside.discard(get_ident())


@contextmanager
def _on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    caller = torch.cuda.current_stream(stream.device)
    stream.wait_stream(caller)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        caller.wait_stream(stream)


class Runner:
    """A cache and the backend over it. `Runtime.step`, generation and `verify` all step here."""

    def __init__(
        self, cache: Cache, backend: Backend, *, limits: Limits, signature: Signature
    ) -> None:
        self.cache = cache
        self.backend = backend
        self.limits = limits
        self.signature = signature
        self.vocab = signature.vocab
        self.embedding_table: torch.Tensor | None = None
        """`[ids, hidden]` on the device, for a model that takes only embeddings."""
        self.device = torch.device(cache.device)
        # TensorRT synchronizes with the default stream, and a CUDA graph cannot be captured on it.
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        if self._stream is not None:
            # Loading filled buffers on this thread's stream, which another thread's steps ignore.
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
        self._exclusive = _Exclusive(self._stream)

    @property
    def id_count(self) -> int:
        """How many token ids a step takes."""
        table = self.embedding_table
        return self.signature.id_count if table is None else len(table)

    def prepare(self, handles: Ints, counts: Ints) -> Step:
        """Use it in a `with`, inside `exclusive`. If it raises, the cache is as it was."""
        return Step(self, handles, counts)

    def warm_up(self, *, largest_only: bool = False) -> None:
        """Compiles and captures every bucket now, rather than in its first step.

        It borrows one sequence and one block, and pads a step of one or two tokens to each size.
        """
        if not self.backend.has_buckets:
            return
        with self.exclusive(), self.cache.trial():
            handle = self.cache.add_sequence(encoder=self.cache.encoder_inputs.blank())
            try:
                for count in range(min(2, self.limits.max_tokens, self.limits.max_seq_len), 0, -1):
                    with self.prepare([handle], [count]) as step:
                        ids, rows = torch.zeros(count, dtype=torch.int32), np.zeros(1, np.int32)
                        self.backend.warm_up(step.batch(ids, rows), largest_only=largest_only)
                    self.cache.truncate(handle, 0)
            finally:
                self.cache.free(handle)
        self.synchronize()

    @property
    def is_held(self) -> bool:
        """Whether this thread is inside `exclusive`, or on its way in."""
        return get_ident() in self._exclusive.inside

    def exclusive(self) -> AbstractContextManager[None]:
        """Keeps other threads out, and runs the block on our stream, in order with the caller's."""
        return nullcontext() if get_ident() in self._exclusive.inside else self._exclusive

    def synchronize(self) -> None:
        """Waits for all queued work. Raises if the GPU is lost, as such errors never clear."""
        if self._stream is not None:
            self._stream.synchronize()
