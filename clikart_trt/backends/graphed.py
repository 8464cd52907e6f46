"""Runs steps from static buffers, as CUDA graphs of a few padded sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import torch

from clikart_plugins.cuda.uploads import UploadRing
from clikart_trt.backends.base import Backend, PackedBatch
from clikart_trt.backends.cuda_graphs import CudaGraphs
from clikart_trt.buckets import FREE_TOKENS, SMALLEST_PREFILL, bucket_sizes, round_up
from clikart_trt.bundle import program as names
from clikart_trt.bundle.signature import Signature

if TYPE_CHECKING:
    from clikart_plugins.indices import StepIndices
    from clikart_plugins.sampling.kernel import KernelSampling
    from clikart_trt.specs import Limits

# TensorRT takes addresses that are multiples of 256 bytes, which is 64 int32 values.
ALIGNED_VALUES = 64
_INDICES = (names.INPUT_IDS, names.POSITION_IDS, names.LOGIT_ROWS)
_STAGED = len(_INDICES) + 2  # and the sampler's entries, of the tokens and of the rows


class Bucket(NamedTuple):
    tokens: int
    rows: int
    decode: bool
    """Whether no sequence has more than one new token. Such a step launches fewer kernels."""


class StepTensors(NamedTuple):
    """One padded step on the device. A bucket's tensors have the same addresses in every step."""

    tensors: dict[str, torch.Tensor]
    """The program's inputs, and its outputs to be filled, by name."""
    bucket: Bucket

    @property
    def input_ids(self) -> torch.Tensor:
        """`[T]` int32, as are `position_ids`. Padding is token 0 at position 0."""
        return self.tensors[names.INPUT_IDS]

    @property
    def position_ids(self) -> torch.Tensor:
        return self.tensors[names.POSITION_IDS]

    @property
    def logit_rows(self) -> torch.Tensor:
        """`[N]` int32. Padding is row 0."""
        return self.tensors[names.LOGIT_ROWS]

    @property
    def logits(self) -> torch.Tensor:
        """`[N, vocab]` float32."""
        return self.tensors[names.LOGITS]


class _Shape(NamedTuple):
    """What follows from a step's token counts and its number of rows."""

    key: object
    step: StepTensors
    size: int
    staged: tuple[np.ndarray, ...]
    """Where its ids, positions, rows and both kinds of entries go."""
    outputs: list[torch.Tensor]


class Planned(Protocol):
    def plan(self, step: StepIndices) -> None: ...


class GraphedBackend(Backend):
    """A `Backend` around any function that runs a model on `StepTensors`, on the current stream.

    For one bucket, `run` must always launch the same work, and never wait for the device. On the
    CPU, or without `capture`, steps are padded alike and every one calls `run`. `capturable` may
    rule out a bucket after its first run. A step that wants more than `limits.max_rows` logits
    gets the later ones from `run_head`, which by default runs the whole step again.
    `interface` declares the tensors. Without it they are ids in and `vocab` logits out.
    """

    has_buckets = True

    def __init__(
        self,
        run: Callable[[StepTensors], None],
        attention: Planned,
        *,
        limits: Limits,
        vocab: int = 0,
        interface: names.Interface | None = None,
        device: torch.device | str,
        capture: bool = True,
        capturable: Callable[[Bucket], bool] = lambda bucket: True,
        run_head: Callable[[StepTensors], None] | None = None,
    ) -> None:
        self._run, self._run_head = run, run_head or run
        self._ops = attention
        self._capturable = capturable
        self._limits = limits
        self._most_tokens = max(limits.max_tokens, limits.max_sequences)
        self._staged = np.zeros(_STAGED * _aligned(self._most_tokens), np.int32)
        self._inputs = torch.zeros(len(self._staged), dtype=torch.int32, device=device)
        self._shape: _Shape | None = None
        self._uploads = UploadRing(self._inputs)
        interface = interface or names.Interface.of(Signature.plain(vocab))
        self._declared, self._outputs = (*interface.inputs, *interface.outputs), interface.names[1]
        most = {names.TOKENS: self._most_tokens, names.ROWS: limits.max_rows}
        self._buffers = {
            tensor.name: torch.zeros(
                _shape(tensor, most), dtype=getattr(torch, tensor.dtype), device=device
            )
            for tensor in self._declared
            if tensor.name not in _INDICES
        }
        self._steps = {bucket: self._tensors(bucket) for bucket in self._all_buckets()}
        self.graphs = CudaGraphs(self._inputs.device, enabled=capture)

    def offer(self, sampler: KernelSampling) -> None:
        if self.sampler is None and not self.graphs.graphs:
            self.sampler = sampler

    def forward(self, batch: PackedBatch) -> list[torch.Tensor]:
        starts, wanted, entries = batch.indices.host.cu_seqlens_q, batch.logit_rows, batch.entries
        key = (starts.tobytes(), len(wanted), entries and len(entries[1]))
        shape = self._shape
        if shape is None or shape.key != key:  # Decode steps repeat their shape.
            size = max(len(batch.positions), len(starts) - 1)
            shape = self._reshape(batch, self._bucket(size, len(wanted), _is_decode(batch)), key)
        self._ops.plan(batch.indices)
        most = shape.step.bucket.rows
        if len(wanted) <= most:
            self._launch(batch, shape)
            return shape.outputs.copy()
        results = [output.new_empty(len(wanted), *output.shape[1:]) for output in shape.outputs]
        for first in range(0, len(wanted), most):
            turn = batch._replace(logit_rows=wanted[first : first + most])
            shape = self._reshape(turn, shape.step.bucket)
            if first:
                self._upload(turn._replace(embeddings=None), shape)
                self._run_head(shape.step)
            else:
                self._launch(turn, shape)
            for result, output in zip(results, shape.outputs, strict=True):
                result[first : first + most] = output
        return results

    def warm_up(self, batch: PackedBatch, *, largest_only: bool = False) -> None:
        decode = _is_decode(batch)
        buckets = sorted((b for b in self._steps if b.decode == decode), reverse=True)
        self._ops.plan(batch.indices)
        for bucket in buckets[: 1 if largest_only else None]:
            self._launch(batch, self._reshape(batch, bucket))

    def _launch(self, batch: PackedBatch, shape: _Shape) -> None:
        self._upload(batch, shape)
        step = shape.step
        self.graphs.run(
            step.bucket, lambda: self._queue(step), lambda: self._capturable(step.bucket)
        )

    def _queue(self, step: StepTensors) -> None:
        """One graph serves steps that sample and steps that do not: those name no entries."""
        if self.sampler is None:
            self._run(step)
            return
        ids, positions, rows, token_entries, row_entries = self._indices(step.bucket)
        self.sampler.feed(ids[: step.bucket.tokens], positions, token_entries)
        self._run(step)
        logits = step.tensors[self._outputs[0]]
        self.sampler.pick(logits, positions, rows[: step.bucket.rows], row_entries)

    def _bucket(self, size: int, rows: int, decode: bool) -> Bucket:
        if decode:
            tokens = min(round_up(size), self._limits.max_sequences)
            return Bucket(tokens, tokens, True)
        tokens = min(round_up(max(size, SMALLEST_PREFILL)), self._most_tokens)
        # Most such steps want a row or a few, and speculative ones many.
        most = FREE_TOKENS if rows <= FREE_TOKENS else tokens
        return Bucket(tokens, min(tokens, most, self._limits.max_rows), False)

    def _all_buckets(self) -> set[Bucket]:
        decode = {self._bucket(n, n, True) for n in bucket_sizes(1, self._limits.max_sequences)}
        sizes = bucket_sizes(SMALLEST_PREFILL, self._most_tokens)
        return decode | {self._bucket(n, rows, False) for n in sizes for rows in (1, n)}

    def _tensors(self, bucket: Bucket) -> StepTensors:
        buffers = self._buffers | dict(zip(_INDICES, self._indices(bucket), strict=False))
        sizes = {names.TOKENS: bucket.tokens, names.ROWS: bucket.rows}
        tensors = {t.name: buffers[t.name][: _shape(t, sizes)[0]] for t in self._declared}
        return StepTensors(tensors, bucket)

    def _indices(self, bucket: Bucket) -> tuple[torch.Tensor, ...]:
        """They lie as close as alignment allows, so that one short copy sends them."""
        return self._inputs[: _STAGED * _aligned(bucket.tokens)].view(_STAGED, -1).unbind()

    def _reshape(self, batch: PackedBatch, bucket: Bucket, key: object = None) -> _Shape:
        """Stages the padding, which stays until the next call."""
        self._shape, step, size = None, self._steps[bucket], _STAGED * _aligned(bucket.tokens)
        staged = self._staged[:size].reshape(_STAGED, -1)
        staged[: len(_INDICES)], staged[len(_INDICES) :] = 0, -1
        tokens, rows = len(batch.positions), len(batch.logit_rows)
        counts = (tokens, tokens, rows, tokens, len(batch.entries[1]) if batch.entries else 0)
        places = tuple(row[:count] for row, count in zip(staged, counts, strict=True))
        outputs = [step.tensors[name][:rows] for name in self._outputs]
        self._shape = _Shape(key, step, size, places, outputs)
        return self._shape

    def _upload(self, batch: PackedBatch, shape: _Shape) -> None:
        _, step, size, (ids, positions, rows, token_entries, row_entries), _ = shape
        positions[:], rows[:] = batch.positions, batch.logit_rows
        on_device = False
        if batch.entries:
            token_entries[:], row_entries[:] = batch.entries
        elif not (on_device := batch.input_ids.is_cuda):
            ids[:] = batch.input_ids.numpy()
        self._uploads.acquire()[:size] = self._staged[:size]
        self._uploads.send((0, size))
        if on_device:
            self._inputs[: len(ids)].copy_(batch.input_ids)
        if (embeddings := batch.embeddings) is not None:
            # Rows that no token reads keep earlier embeddings, which are as good as any padding.
            target = step.tensors[names.EMBEDDINGS][: len(ids)]
            if target.is_cuda and embeddings.is_cpu:  # Unpinned, it would wait for the last step.
                embeddings = embeddings.pin_memory()
            target.copy_(embeddings, non_blocking=True)


def _shape(tensor: names.Declared, sizes: dict[str, int]) -> list[int]:
    return [sizes[dim] if isinstance(dim, str) else dim for dim in tensor.dims]


def _is_decode(batch: PackedBatch) -> bool:
    starts = batch.indices.host.cu_seqlens_q
    return bool((starts[1:] - starts[:-1]).max() <= 1)


def _aligned(count: int) -> int:
    return -(-count // ALIGNED_VALUES) * ALIGNED_VALUES
