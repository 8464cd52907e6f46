"""The source model's own answers, which every bundle is compared with."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Protocol

import numpy as np
import onnx_ir as ir

from clikart_builder.decoder.load import Decoder
from clikart_builder.decoder.lowering.experts import lacks_cpu_kernel
from clikart_builder.graph.edit import tidy
from clikart_builder.graph.evaluate import Evaluator
from clikart_builder.graph.recurrent import CONVOLUTION, LINEAR_ATTENTION
from clikart_trt.bundle.feeds import control_feeds
from clikart_trt.bundle.signature import Input, Signature
from clikart_trt.check.answers import Answer, EncoderInputs, Rows, Sequences, encoder_of
from clikart_trt.check.stand_ins import embedding_feeds

_LONGEST_WHOLE, _CHUNK = 640, 256
"""A longer sequence runs in chunks: a step holds all of its scores, and all of its logits."""


class Reference(Protocol):
    def run(self, sequences: Sequences, rows: Rows = None) -> list[Answer]:
        """Each sequence by itself. It gets its `encoder_of` the `encoder_samples`."""


def in_chunk(rows: list[int] | None, start: int, stop: int) -> list[int]:
    """Those of `rows` that lie in `start:stop`, counted from `start`."""
    return [at - start for at in range(start, stop) if rows is None or at in rows]


class Oracle:
    """Runs the file as exported on onnxruntime, with none of our lowering or rewriting."""

    def __init__(self, decoder: Decoder, model: ir.Model | None = None) -> None:
        """`model` is another graph with the decoder's inputs and outputs, to run in its place."""
        self._signature = decoder.signature
        if decoder.encoder and model is None:
            as_exported = replace(decoder.encoder, model=decoder.encoder.original)
            decoder = replace(decoder, encoder=as_exported)
        self._encoded = encoder_results(decoder)
        # onnxruntime has no CPU kernel for a GroupQueryAttention that also normalizes q and k.
        nodes = decoder.original.graph
        on_cpu = not any(n.op_type == "GroupQueryAttention" and any(n.inputs[14:16]) for n in nodes)
        on_cpu = on_cpu and not any(map(lacks_cpu_kernel, nodes))
        # It runs its own recurrent operators. ONNX's come with an opset that it may not know.
        on_cpu = on_cpu and not any(
            n.op_type in (CONVOLUTION, LINEAR_ATTENTION) and not n.domain for n in nodes
        )
        model = tidy(model or (decoder.original if on_cpu else decoder.model))
        for node in model.graph:
            # These trade accuracy for speed, and keep only a window of the cache.
            for name in ("accuracy_level", "sliding_window_cache"):
                node.attributes.pop(name, None)
        self._inputs = {value.name: value for value in model.graph.inputs}
        wanted: set[str | None] = {tensor.name for tensor in self._signature.outputs}
        wanted |= {tensor.present for tensor in self._signature.inputs}
        self._outputs = {value.name: value for value in model.graph.outputs if value.name in wanted}
        self._evaluate = Evaluator(
            model.graph.inputs, list(self._outputs.values()), model.opset_imports
        )

    def run(self, sequences: Sequences, rows: Rows = None) -> list[Answer]:
        return list(map(self._run, sequences, rows or repeat(None)))

    def _run(self, tokens: Sequence[int], rows: list[int] | None) -> Answer:
        signature = self._signature
        cached = sorted(signature.having("key", "value"), key=lambda tensor: tensor.layer or 0)
        batch, new = signature.tokens.dims[:2]
        step = new if isinstance(new, int) else len(tokens)
        ids = np.zeros(
            (batch if isinstance(batch, int) else 1, -(-len(tokens) // step) * step), int
        )
        ids[:, : len(tokens)] = tokens
        state = empty_state(signature, *ids.shape, encoded=encoder_of(tokens, self._encoded))
        outputs: dict[str, list[np.ndarray]] = {tensor.name: [] for tensor in signature.outputs}
        if rows and not isinstance(new, int) and step > _LONGEST_WHOLE:
            step = _CHUNK
        for past in range(0, len(tokens), step):
            end = min(past + step, ids.shape[1])
            feeds = step_feeds(signature, ids, past, end) | state
            results = self._evaluate({self._inputs[name]: array for name, array in feeds.items()})
            for name, parts in outputs.items():
                every = results.pop(self._outputs[name]).reshape(len(ids), end - past, -1)[0]
                parts.append(every[in_chunk(rows, past, min(end, len(tokens)))])
            carried = (*cached, *signature.having("state"))
            state |= {tensor.name: results[self._outputs[tensor.present]] for tensor in carried}
        keys, values = (
            [
                _by_head(t, state[t.name], len(ids))[:, : len(tokens)]
                for t in cached
                if t.role == role
            ]
            for role in ("key", "value")
        )
        return Answer.of(list(map(np.concatenate, outputs.values())), keys, values)


def empty_state(
    signature: Signature,
    batch: int,
    length: int,
    past: int = 0,
    encoded: EncoderInputs | None = None,
) -> dict[str, np.ndarray]:
    """A cache for `length` tokens, after `past` of zeros.

    What an encoder gives is `encoded` in each row, or else seeded noise.
    """
    sizes = {"batch": batch, "past": past, "total": signature.capacity or length, "encoder": 7}
    rng, state = np.random.default_rng(0), {}
    for tensor in (*signature.kv, *signature.having("state", "encoder_states", "encoder_mask")):
        shape = [sizes[dim] if isinstance(dim, str) else dim for dim in tensor.dims]
        if tensor.role in ("key", "value", "state", "encoder_mask"):
            state[tensor.name] = np.full(shape, tensor.role == "encoder_mask", tensor.dtype)
        else:
            noise = rng.standard_normal(shape[1:]).astype(tensor.dtype)
            state[tensor.name] = np.repeat(noise[None], shape[0], axis=0)
    return state | {name: array.repeat(batch, 0) for name, array in (encoded or {}).items()}


def encoder_inputs(
    signature: Signature, feeds: Mapping[str, np.ndarray], row: int
) -> EncoderInputs:
    """One row of an encoder-decoder's inputs, for `add_sequence`. Otherwise nothing."""
    inputs = signature.having("cross_key", "cross_value", "encoder_states", "encoder_mask")
    return {tensor.name: feeds[tensor.name][row : row + 1] for tensor in inputs}


def encoder_noise(signature: Signature) -> EncoderInputs:
    """The oracle's stand-in for an encoder's outputs."""
    return encoder_inputs(signature, empty_state(signature, 1, 0), 0)


def encoder_samples(decoder: Decoder) -> Sequence[EncoderInputs]:
    """What a build's checks give their sequences as `encoder`."""
    return decoder.encoder.samples if decoder.encoder else [encoder_noise(decoder.signature)]


def encoder_results(decoder: Decoder) -> Sequence[EncoderInputs]:
    """What the decoder reads for each of `encoder_samples`."""
    if decoder.encoder is None:
        return encoder_samples(decoder)
    signature = decoder.signature
    first = signature.having("cross_key", "encoder_states")[0]
    return [
        dict(one)
        | {
            mask.name: np.ones((1, one[first.name].shape[first.length_axis]), mask.dtype)
            for mask in signature.having("encoder_mask")
        }
        for one in decoder.encoder.results
    ]


def step_feeds(signature: Signature, ids: np.ndarray, past: int, end: int) -> dict[str, np.ndarray]:
    """The control inputs that feed the columns `past:end` of `ids`."""
    static = any("total" in tensor.dims for tensor in signature.kv)
    total = signature.capacity or ids.shape[1] if static else end
    real = np.tile(np.arange(total) < end, (len(ids), 1))
    positions = np.tile(np.arange(past, end), (len(ids), 1))
    new = ids[:, past:end]
    return control_feeds(signature, new, positions, real, past) | embedding_feeds(signature, new)


def _by_head(tensor: Input, present: np.ndarray, batch: int) -> np.ndarray:
    rows = np.moveaxis(present, tensor.length_axis, -2)
    return rows.reshape(batch, -1, *rows.shape[-2:])[0]
