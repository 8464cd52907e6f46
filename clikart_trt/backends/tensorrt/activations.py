"""The tensors that pass between the stages of a program, at addresses that never change."""

from collections.abc import Sequence
from math import prod

import torch

from clikart_trt.backends.program import Stage, last_uses


class Activations:
    """Tensors whose lives do not overlap share memory, and so do all buckets.

    A capture thus sees the addresses of the run before it. TensorRT may set itself up again after
    a change of address, which no CUDA graph can hold.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shared: dict[str, list[torch.Tensor]] = {}
        """By name, the buffers of the tensors that it takes turns with. Graphs keep using the old
        ones after a larger one is added, so the largest step should come first."""
        self._own: dict[str, torch.Tensor] = {}

    def assign(self, stages: Sequence[Stage]) -> None:
        """Decides, once, which tensors take turns."""
        if self._shared:
            return
        idle: list[list[torch.Tensor]] = []
        for stage, spent in zip(stages, last_uses(stages), strict=True):
            self._shared |= {name: idle.pop() if idle else [] for name in stage.outputs}
            idle += [self._shared[name] for name in spent if name in self._shared]

    def get(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = prod(shape) * dtype.itemsize
        if name not in self._own or len(self._own[name]) < size:
            buffers = self._shared[name]
            if not buffers or len(buffers[-1]) < size:
                buffers.append(torch.empty(size, dtype=torch.uint8, device=self._device))
            self._own[name] = buffers[-1]
        return self._own[name][:size].view(dtype).view(shape)
