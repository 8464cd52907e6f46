"""Sampling on the CUDA kernels. Nothing here waits for the device."""

from __future__ import annotations

import ctypes
from pathlib import Path

import numpy as np
import torch

from clikart_plugins.cuda.compiler import Source
from clikart_plugins.cuda.launcher import Launcher
from clikart_plugins.cuda.uploads import upload
from clikart_plugins.sampling.base import SETTINGS, Biases, Masks, base_of

THREADS, TEAM = 512, 8


class Args(ctypes.Structure):
    """The kernels' one parameter, as `csrc/sampling.cu` declares it."""

    _fields_ = tuple(
        (name, kind)
        for kind, names in (
            (ctypes.c_void_p, "history settings peaks sums lists results"),
            (ctypes.c_void_p, "input_ids positions token_entries"),
            (ctypes.c_void_p, "logits logit_rows row_entries allowed"),
            (ctypes.c_int32, "tokens longest vocab base groups"),
        )
        for name in names.split()
    )


def source_for(vocab: int) -> Source:
    per_lane = -(-base_of(vocab) // TEAM)
    return Source(Path(__file__).parent / "csrc/sampling.cu", (f"PER_LANE={per_lane}",))


class KernelSampling:
    """Holds each entry's settings and tokens on the device, so that a step can start before the
    host has seen the last one's end. Its calls share one workspace: make them on one stream."""

    def __init__(
        self,
        entries: int,
        longest: int,
        rows: int,
        vocab: int,
        device: torch.device,
        launcher: Launcher,
    ) -> None:
        self._device, self._launcher, base = device, launcher, base_of(vocab)
        self._feed, self._summarize, self._draw = (
            launcher.load(source_for(vocab), name, threads=THREADS)
            for name in ("feed", "summarize", "draw")
        )
        groups = -(-vocab // base)
        self._history = torch.zeros(entries, longest, dtype=torch.int32, device=device)
        self._settings = torch.zeros(entries, SETTINGS.itemsize, dtype=torch.uint8, device=device)
        self._workspace = torch.empty(3, rows, groups, dtype=torch.float32, device=device)
        self.results = torch.zeros(rows, dtype=torch.int32, device=device)
        """The tokens of the last `pick`, or `NOT_A_NUMBER`."""
        owned = (self._history, self._settings, *self._workspace, self.results)
        addresses = (tensor.data_ptr() for tensor in owned)
        self._args = Args(*addresses, longest=longest, vocab=vocab, base=base, groups=groups)

    def configure(self, entry: int, settings: np.ndarray) -> None:
        self._settings[entry] = upload(settings.view(np.uint8), self._device)

    def write(self, entry: int, start: int, tokens: np.ndarray) -> None:
        self._history[entry, start : start + len(tokens)] = upload(tokens, self._device)

    def read(self, entries: np.ndarray, positions: np.ndarray) -> torch.Tensor:
        ids, on_device, places = self._upload(np.zeros_like(entries), entries, positions)
        self.feed(ids, places, on_device)
        return ids

    def sample(
        self,
        logits: torch.Tensor,
        entries: np.ndarray,
        positions: np.ndarray,
        biases: Biases | None = None,
        masks: Masks | None = None,
    ) -> torch.Tensor:
        """As `ReferenceSampling.sample`, outside a CUDA graph. The result is in `results`."""
        scores, count = logits.to(torch.float32, copy=True).contiguous(), len(entries)
        if biases:
            rows, tokens, values = (upload(array, self._device) for array in biases)
            scores.index_put_((rows, tokens), values, accumulate=True)
        allowed = None if masks is None else upload(masks.for_all(count), self._device)
        before, logit_rows, on_device = self._upload(positions - 1, np.arange(count), entries)
        self.pick(scores, before, logit_rows, on_device, allowed)
        return self.results[:count]

    # These two take contiguous int32 tensors, and neither allocate nor synchronize.

    def feed(self, input_ids: torch.Tensor, positions: torch.Tensor, entries: torch.Tensor) -> None:
        """Sets `[T]` ids to the entries' tokens at these positions, but where an entry is -1."""
        args = self._args
        args.input_ids, args.positions = input_ids.data_ptr(), positions.data_ptr()
        args.token_entries, args.tokens = entries.data_ptr(), len(input_ids)
        self._feed((-(-args.tokens // THREADS), 1), args, self._launcher.current_stream())

    def pick(
        self,
        logits: torch.Tensor,
        positions: torch.Tensor,
        logit_rows: torch.Tensor,
        entries: torch.Tensor,
        allowed: torch.Tensor | None = None,
    ) -> None:
        """Row r of `[N, vocab]` float32 logits gives `entries[r]`, unless that is -1, its token
        after `positions[logit_rows[r]]`. Penalties and masks change the logits in place."""
        args, stream = self._args, self._launcher.current_stream()
        args.logits, args.positions = logits.data_ptr(), positions.data_ptr()
        args.logit_rows, args.row_entries = logit_rows.data_ptr(), entries.data_ptr()
        args.allowed = None if allowed is None else allowed.data_ptr()
        self._summarize((-(-args.groups // (THREADS // TEAM)), len(logit_rows)), args, stream)
        self._draw((len(logit_rows), 1), args, stream)

    def _upload(self, *arrays: np.ndarray) -> tuple[torch.Tensor, ...]:
        return upload(np.array(arrays, np.int32), self._device).unbind()
