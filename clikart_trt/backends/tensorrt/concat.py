"""Runs the one engine of a concat bundle, and replays the runs whose shapes repeat."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

import torch

from clikart_trt.backends.cuda_graphs import CudaGraphs
from clikart_trt.backends.tensorrt.engines import Context, load_engines
from clikart_trt.specs import choose_profile

if TYPE_CHECKING:
    from clikart_trt.backends.program import Tensors
    from clikart_trt.bundle import Bundle

MOST_GRAPHS = 256
"""Each has a context of its own. Beyond this many, the least recently used goes."""


class ConcatEngine:
    def __init__(self, bundle: Bundle, backend: str, device: torch.device, capture: bool) -> None:
        (self._engine,) = load_engines(bundle, backend, device).values()
        self._profiles = bundle.manifest.profiles
        self._by_profile: dict[int, Context] = {}
        self._by_binding: dict[Hashable, Context] = {}
        self.graphs = CudaGraphs(device, enabled=capture)
        self.on_host = self._engine.host_inputs

    def run(self, tensors: Tensors, sizes: Mapping[str, int], repeats: bool) -> None:
        """Enqueues one run on the current stream. `tensors` has every input and output."""
        profile = choose_profile(self._profiles, sizes)
        for output, source in self._engine.in_place.items():
            tensors[source] = tensors[output].copy_(tensors[source])
        if not repeats:
            if profile not in self._by_profile:
                self._by_profile[profile] = self._engine.context(profile)
            self._by_profile[profile].run(tensors)
            return
        # A graph holds all of this, so it serves any run that has the same.
        binding = tuple(
            (str(tensor.tolist()) if name in self.on_host else tensor.data_ptr(), tensor.shape)
            for name, tensor in tensors.items()
        )
        context = self._by_binding.pop(binding, None) or self._engine.context(profile, eager=True)
        self._by_binding[binding] = context
        if len(self._by_binding) > MOST_GRAPHS:
            oldest = next(iter(self._by_binding))
            self.graphs.graphs.pop(oldest, None)
            del self._by_binding[oldest]
        self.graphs.run(binding, lambda: context.run(tensors), context.capturable)
