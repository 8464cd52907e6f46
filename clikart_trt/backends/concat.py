"""Runs a packed step on a graph that takes rectangular batches."""

from collections.abc import Callable, Mapping
from math import prod

import numpy as np
import torch

from clikart_trt.backends.base import Backend, PackedBatch
from clikart_trt.backends.program import Tensors
from clikart_trt.bundle.feeds import control_feeds
from clikart_trt.bundle.signature import Signature
from clikart_trt.cache.concat.cache import ConcatCache

RunGraph = Callable[[Tensors, Mapping[str, int], bool], None]
"""Takes every input and output by name, and a run's `sizes` and `repeats`."""


class ConcatBackend(Backend):
    def __init__(
        self, graph: RunGraph, cache: ConcatCache, signature: Signature, on_host: set[str]
    ) -> None:
        """`on_host` names the inputs that the graph reads from host memory."""
        self._graph, self._cache, self._signature, self._on_host = graph, cache, signature, on_host
        self._buffers: dict[str, torch.Tensor] = {}

    def forward(self, batch: PackedBatch) -> list[torch.Tensor]:
        """Runs the cache's pending step."""
        signature, ids = self._signature, batch.input_ids.cpu().numpy()
        device, count = self._cache.device, len(batch.logit_rows)
        results = {t.name: torch.empty(count, *t.shape, device=device) for t in signature.outputs}
        for run in self._cache.runs():
            feeds = control_feeds(
                signature, ids[run.tokens], run.positions, run.real, run.sizes["past"]
            )
            found = {
                name: self._buffer(name, (*run.tokens.shape, *result.shape[1:]), torch.float32)
                for name, result in results.items()
            }
            tensors = {name: self._upload(name, array) for name, array in feeds.items()}
            for tensor in signature.having("embeddings"):
                shape = (*run.tokens.shape, signature.embedding_size)
                tensors[tensor.name] = self._buffer(tensor.name, shape, torch.float32)
                if batch.embeddings is not None:
                    tensors[tensor.name].copy_(batch.embeddings[torch.from_numpy(run.tokens)])
            self._graph(tensors | run.tensors | found, run.sizes, run.repeats)
            # A token's first place in the batch is its own, and any later one is padding.
            tokens, places = np.unique(run.tokens, return_index=True)
            wanted = np.isin(batch.logit_rows, tokens).nonzero()[0]
            picks = np.stack([wanted, places[tokens.searchsorted(batch.logit_rows[wanted])]])
            rows, sources = torch.from_numpy(picks).to(device)
            for name, result in results.items():
                result[rows] = found[name].flatten(0, 1)[sources]
        return list(results.values())

    def _upload(self, name: str, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return (
            tensor
            if name in self._on_host
            else self._buffer(name, array.shape, tensor.dtype).copy_(tensor)
        )

    def _buffer(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """It keeps its address, which a CUDA graph needs, until a larger shape comes."""
        size = prod(shape)
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = torch.zeros(size, dtype=dtype, device=self._cache.device)
        return self._buffers[name][:size].view(shape)
