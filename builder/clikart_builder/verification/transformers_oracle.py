"""A checkpoint's answers, from transformers itself."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from clikart_builder.decoder.inner import HIDDEN_STATES
from clikart_builder.decoder.load import Decoder
from clikart_builder.decoder.oracle import Oracle, in_chunk
from clikart_trt.check.answers import Answer, Rows, Sequences, encoder_of
from clikart_trt.check.stand_ins import stand_ins

if TYPE_CHECKING:
    from clikart_builder.sources.checkpoint import Checkpoint

_CHUNK = 512
"""Tokens at a time, since eager attention holds all of their scores."""


class TransformersOracle:
    """Runs the model's own code in float32, with none of our hooks, a weight at a time."""

    def __init__(self, checkpoint: Checkpoint, decoder: Decoder) -> None:
        self._checkpoint, self._decoder = checkpoint, decoder
        self._names = [output.name for output in decoder.signature.outputs]

    def run(self, sequences: Sequences, rows: Rows = None) -> list[Answer]:
        return list(map(self._run, sequences, rows or repeat(None)))

    def _run(self, tokens: Sequence[int], rows: list[int] | None) -> Answer:
        from transformers.cache_utils import (
            DynamicCache,
            DynamicLayer,
            DynamicSlidingWindowLayer,
            EncoderDecoderCache,
        )

        from clikart_builder.sources.hooks.recurrent.modules import is_griffin, own_cache

        cache = DynamicCache(config=self._checkpoint.model.config)
        # The mask has the window, and the comparison wants every key.
        cache.layers = [
            DynamicLayer() if type(layer) is DynamicSlidingWindowLayer else _whole(layer)
            for layer in cache.layers
        ]
        if (own := own_cache(self._checkpoint.model)) is not None:
            cache = own
        given: dict[str, Any] = {"past_key_values": cache}
        # With no attention there are no scores to bound, and the cache goes by another name.
        # Modules that keep their own state start again in each chunk.
        whole = own is not None or any(map(is_griffin, self._checkpoint.model.modules()))
        size = _CHUNK if self._decoder.signature.kv and not whole else len(tokens)
        if encoder := self._decoder.encoder:
            cache, sample = DynamicCache(), encoder_of(tokens, encoder.samples)
            given = {name: torch.from_numpy(array) for name, array in sample.items()}
            given["past_key_values"] = EncoderDecoderCache(cache, DynamicCache())
        chunks = [
            self._step(ids, given, in_chunk(rows, index * size, index * size + ids.shape[1]))
            for index, ids in enumerate(torch.tensor([tokens]).split(size, dim=1))
        ]
        found = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
        if len(found) < len(self._names):  # Only the export has a name for these.
            (exported,) = Oracle(self._decoder).run([tokens], None if rows is None else [rows])
            found = dict(zip(self._names, exported.outputs, strict=True)) | found
        held = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
        return Answer.of(
            [found[name] for name in self._names],
            [layer.keys[0].numpy() for layer in held],
            [layer.values[0].numpy() for layer in held],
        )

    def _step(
        self, ids: torch.Tensor, inputs: dict[str, Any], rows: list[int]
    ) -> dict[str, np.ndarray]:
        def embed(module: Any, arguments: Any, found: torch.Tensor) -> None:
            if (given := ids < 0).any():
                found[given] = torch.from_numpy(stand_ins(ids[given].numpy(), found.shape[-1]))

        def pick(module: Any, arguments: Any) -> torch.Tensor | None:
            """The head is spared the other tokens, whose logits would fill the memory."""
            return arguments[0][:, rows or [0]] if arguments[0].shape[:-1] == ids.shape else None

        model = self._checkpoint.model
        with model.get_input_embeddings().register_forward_hook(embed), ExitStack() as hooks:
            if len(rows) < ids.shape[1] and (head := model.get_output_embeddings()) is not None:
                hooks.enter_context(head.register_forward_pre_hook(pick))
            output = self._checkpoint.run(
                **{"decoder_input_ids" if self._decoder.encoder else "input_ids": ids.clamp(min=0)},
                **inputs,
                use_cache=True,
                output_hidden_states=len(self._names) > 1,
            )
        named = {"logits": output.logits}
        for index, state in enumerate(output.get(HIDDEN_STATES) or ()):
            named[f"{HIDDEN_STATES}.{index}"] = named[HIDDEN_STATES] = state
        own = {name: named[name][0].numpy() for name in self._names if name in named}
        return {n: a[rows] if len(a) == ids.shape[1] else a[: len(rows)] for n, a in own.items()}


def _whole(layer: Any) -> Any:
    """A layer with recurrent state and a window of keys, as one that keeps them all."""
    from transformers import cache_utils

    if type(layer).__name__ != "LinearAttentionAndSlidingWindowAttentionLayer":
        return layer
    return cache_utils.LinearAttentionAndFullAttentionLayer(layer.number_of_states)
