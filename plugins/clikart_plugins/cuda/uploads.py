"""Uploads from the host that do not wait for the device."""

from functools import lru_cache, partial

import numpy as np
import torch


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy on the device, made on the current stream."""
    tensor = torch.from_numpy(array.copy())
    # A copy from pageable memory would wait for the running step. torch keeps pinned memory out of
    # use until the copy is done.
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _slices(
    target: torch.Tensor, sources: list[torch.Tensor], turn: int, start: int, stop: int
) -> tuple[torch.Tensor, torch.Tensor]:
    return target[start:stop], sources[turn][start:stop]


class UploadRing:
    """Fills one flat device tensor, step after step, through a ring of pinned buffers.

    An asynchronous copy reads its source when the stream reaches it, which may be a step later. So
    a buffer is handed out again only after the event behind its last copy has passed.
    """

    def __init__(self, target: torch.Tensor, depth: int = 3) -> None:
        """`target` is one-dimensional. On the CPU it is its own staging buffer."""
        self._target = target
        self._turn = 0
        self._buffers = [target]
        self._events: list[torch.cuda.Event] = []
        if target.is_cuda:
            self._buffers = [
                torch.zeros(len(target), dtype=target.dtype, pin_memory=True) for _ in range(depth)
            ]
            self._events = [torch.cuda.Event() for _ in range(depth)]
        self._arrays = [buffer.numpy() for buffer in self._buffers]
        # Slicing a tensor is slow, and decode steps repeat their spans.
        self._slices = lru_cache(8 * depth)(partial(_slices, target, self._buffers))

    def acquire(self) -> np.ndarray:
        """A host array shaped like the target. Its contents are stale: write all that you send."""
        if self._events:
            self._turn = (self._turn + 1) % len(self._events)
            self._events[self._turn].synchronize()
        return self._arrays[self._turn]

    def send(self, *spans: tuple[int, int]) -> None:
        """Copies each `(start, stop)` of the acquired array to the target, on the current stream.

        Call it outside any CUDA graph capture.
        """
        if self._events:
            for span in spans:
                target, source = self._slices(self._turn, *span)
                target.copy_(source, non_blocking=True)
            self._events[self._turn].record(torch.cuda.current_stream(self._target.device))
