"""A Polygraphy runner that makes a bundle look like the ONNX model it was built from."""

import os
import time
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata
from polygraphy.datatype import DataType

from clikart_builder.decoder.oracle import empty_state, encoder_inputs, step_feeds
from clikart_plugins.errors import ClikartError
from clikart_trt.bundle import Bundle
from clikart_trt.check.stand_ins import number_count
from clikart_trt.runtime import Runtime

Feeds = dict[str, np.ndarray]


class ClikartRunner(BaseRunner):
    """Takes the source model's inputs and gives its outputs, so it can stand beside `OnnxrtRunner`.

    Each call loads the given past into fresh sequences, runs the new tokens and frees them.
    Padding is never run, so its outputs are zeros. `options` go to `Runtime.load`.
    """

    def __init__(
        self, bundle: str | os.PathLike[str], name: str | None = None, **options: Any
    ) -> None:
        super().__init__(name=name, prefix="clikart-runner")
        self._bundle = bundle if isinstance(bundle, Bundle) else Bundle.open(bundle)
        self._signature = self._bundle.manifest.signature
        self._options = options

    def activate_impl(self) -> None:
        self.runtime = Runtime.load(self._bundle, **self._options)

    def deactivate_impl(self) -> None:
        del self.runtime

    def get_input_metadata_impl(self) -> TensorMetadata:
        metadata = TensorMetadata()
        for tensor in self._signature.source_inputs:
            metadata.add(tensor.name, getattr(DataType, tensor.dtype.upper()), tensor.dims)
        return metadata

    def infer_impl(self, feed_dict: dict[str, Any]) -> Feeds:
        feeds = {name: np.asarray(value) for name, value in feed_dict.items()}
        given = feeds[self._signature.tokens.name]
        past, real = self._layout(feeds, *given.shape[:2])
        fed = real[:, past:]
        results = OrderedDict(
            (tensor.name, np.zeros((*given.shape[:2], *tensor.shape), np.float32))
            for tensor in self._signature.outputs
            if not tensor.inner
        )
        handles: dict[int, int] = {}
        try:
            for row in np.flatnonzero(fed.any(axis=1)).tolist():
                handles[row] = self._load_past(feeds, row, np.flatnonzero(real[row, :past]))
            start = time.perf_counter()
            tokens = [given[row, fed[row]] for row in handles]
            found = self.runtime.step([*handles.values()], tokens, "all", outputs=list(results))
            for name, tensor in found.items():
                results[name][fed] = tensor.cpu().numpy()
            self.inference_time = time.perf_counter() - start
        finally:
            for handle in handles.values():
                self.runtime.cache.free(handle)
        return results

    def _layout(self, feeds: Feeds, batch: int, new: int) -> tuple[int, np.ndarray]:
        """The past's width, and which of the `[batch, past + new]` columns are real tokens."""
        by_role = {tensor.role: feeds[tensor.name] for tensor in self._signature.source_inputs}
        key = self._signature.having("key")[0]
        if "past" in key.dims:
            past = feeds[key.name].shape[key.length_axis]
        else:  # A static cache is as wide as it can get, and the step says where it writes.
            past = int(by_role.get("past_length", by_role.get("positions", np.zeros(1))).flat[0])

        real = np.ones((batch, past + new), bool)
        if "mask" in by_role:
            real = by_role["mask"][:, : past + new] != 0
        elif "pair_mask" in by_role:
            last = by_role["pair_mask"][:, 0, -1, : past + new]
            real = last if last.dtype == bool else last == 0
        if real.shape != (batch, past + new):
            raise ClikartError(
                f"The mask must cover {past} past and {new} new tokens of {batch} sequences, "
                f"but it covers {real.shape}."
            )
        counted = (real.cumsum(axis=1) - 1)[:, past:]
        if ((by_role.get("positions", counted) != counted) & real[:, past:]).any():
            raise ClikartError(
                "A bundle numbers each sequence's unmasked tokens from 0, so the positions must be "
                f"{counted.tolist()}. `ClikartRunner.sample_feeds` gives inputs that fit."
            )
        return past, real

    def _load_past(self, feeds: Feeds, row: int, columns: np.ndarray) -> int:
        encoder = encoder_inputs(self._signature, feeds, row)
        if not len(columns):
            return self.runtime.cache.add_sequence(encoder=encoder)
        parts: dict[str, list[torch.Tensor]] = {"key": [], "value": []}
        for tensor in sorted(self._signature.having("key", "value"), key=lambda t: t.layer or 0):
            held = np.moveaxis(feeds[tensor.name], tensor.length_axis, -2)[row][..., columns, :]
            by_head = held.reshape(1, -1, *held.shape[-2:]).astype(np.float32)
            parts[tensor.role].append(torch.from_numpy(by_head))
        pairs = list(zip(parts["key"], parts["value"], strict=True))
        return self.runtime.cache.from_past_key_values(pairs, encoder=encoder)

    def sample_feeds(self, seed: int = 0) -> list[Feeds]:
        """Seeded inputs for `Comparator.run`: a prefill, and a decode step over a random past.

        Polygraphy's own random inputs do not agree with each other, so no decoder can run them.
        """
        signature, manifest = self._signature, self._bundle.manifest
        limits, rng = manifest.limits, np.random.default_rng(seed)
        batch, width = signature.tokens.dims[:2]
        batch = batch if isinstance(batch, int) else min(2, limits.max_sequences)
        prefill = min(20, limits.max_tokens // batch, limits.max_seq_len)
        shapes = [(0, prefill), (min(35, limits.max_seq_len - 1), 1)]
        samples = []
        for past, new in shapes if isinstance(width, str) else [(0, width)]:
            ids = rng.integers(number_count(signature), size=(batch, past + new))
            feeds = step_feeds(signature, ids, past, past + new)
            feeds |= empty_state(signature, *ids.shape)
            for tensor in signature.having("key", "value"):
                shape = list(feeds[tensor.name].shape)
                shape[tensor.length_axis] = shape[tensor.length_axis] or past
                feeds[tensor.name] = rng.standard_normal(shape).astype(tensor.dtype)
            samples.append({tensor.name: feeds[tensor.name] for tensor in signature.source_inputs})
        return samples
