"""An encoder-decoder of transformers as two functions of plain tensors, and their export."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from clikart_builder.encoder.samples import padding_token, without_padding
from clikart_builder.encoder.shapes import find_shape
from clikart_builder.graph.edit import INT64, name_of
from clikart_builder.graph.evaluate import Evaluator
from clikart_builder.model_files import SourceError
from clikart_builder.sources.cached_decoder import Traceable, shape_of
from clikart_builder.sources.checkpoint import Checkpoint, quiet
from clikart_builder.sources.hooks.base import BATCH, NEW, PAST
from clikart_builder.sources.hooks.keys import layer_of
from clikart_trt.specs import Shape

ENCODER_MASK = "encoder_attention_mask"
_ENCODER = 7


def _names(kind: str, side: str, layers: int) -> list[str]:
    """As optimum has them."""
    return [f"{kind}.{index}.{side}.{part}" for index in range(layers) for part in ("key", "value")]


def _tensors(cache: Any) -> list[torch.Tensor]:
    return [part for layer in cache.layers for part in (layer.keys, layer.values)]


class CrossKeys(Traceable):
    """The encoder, and the decoder's projections of its output to each layer's keys and values."""

    first: Any = None
    """The model's output for `example` and one token."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.name = model.main_input_name
        self.is_text = self.name == "input_ids"
        shape, self.axis = find_shape(None, self.is_text, model.config.to_dict(), self._takes)
        self.example = {self.name: self.sample(shape)}
        self.input_axes = {self.name: {} if self.axis is None else {self.axis: "length"}}
        cross = _tensors(self.first.past_key_values.cross_attention_cache)
        names = _names("past_key_values", "encoder", len(cross) // 2)
        self.output_shapes = {
            name: shape_of(part, {2: "encoder"}) for name, part in zip(names, cross, strict=True)
        }

    def sample(self, shape: Shape) -> torch.Tensor:
        rng = np.random.default_rng(0)
        if self.is_text:
            rows = self.model.get_input_embeddings().num_embeddings
            return torch.from_numpy(rng.integers(rows, size=shape))
        return torch.from_numpy(rng.standard_normal(shape, np.float32)) / 2

    def _takes(self, shape: Shape) -> bool:
        try:
            with self.model.get_encoder().register_forward_hook(self._note_result):
                output = self._run(self.sample(shape))
        except (RuntimeError, ValueError, IndexError):
            return False
        self.first = self.first or output
        return True

    def _note_result(self, module: Any, given: Any, result: Any) -> None:
        self.result_class = type(result)

    def _run(self, given: torch.Tensor) -> Any:
        return self.model(
            **{self.name: given},
            decoder_input_ids=torch.zeros(1, 1, dtype=torch.int64),
            past_key_values=EncoderDecoderCache(DynamicCache(), DynamicCache()),
            use_cache=True,
        )

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(_tensors(self._run(*inputs).past_key_values.cross_attention_cache))


class CrossDecoder(Traceable):
    """The decoder alone. It takes each layer's own past, and the keys that `CrossKeys` gives."""

    def __init__(self, encoder: CrossKeys) -> None:
        super().__init__(encoder.model)
        first, cache = encoder.first, encoder.first.past_key_values
        self.result_class = encoder.result_class
        self.width = first.encoder_last_hidden_state.shape[-1]
        self.example = {
            "input_ids": torch.zeros(BATCH, NEW, dtype=torch.int64),
            "attention_mask": torch.ones(BATCH, PAST + NEW, dtype=torch.int64),
        }
        self.input_axes = {
            "input_ids": {0: "batch", 1: "new"},
            "attention_mask": {0: "batch", 1: "total"},
        }
        if "decoder_position_ids" in inspect.signature(self.model.forward).parameters:
            self.example["position_ids"] = torch.arange(PAST, PAST + NEW).repeat(BATCH, 1)
            self.input_axes["position_ids"] = self.input_axes["input_ids"]
        if encoder.is_text:  # Any other mask counts the encoder's input, and not its output.
            self.example[ENCODER_MASK] = torch.ones(BATCH, _ENCODER + 2, dtype=torch.int64)
            self.input_axes[ENCODER_MASK] = {0: "batch", 1: "encoder"}
        self.output_shapes = {"logits": ["batch", "new", first.logits.shape[-1]]}
        own, cross = map(_tensors, (cache.self_attention_cache, cache.cross_attention_cache))
        self.past = _names("past_key_values", "decoder", len(own) // 2)
        self.cross = list(encoder.output_shapes)
        for names, parts, axis, length in (
            (self.past, own, "past", PAST),
            (self.cross, cross, "encoder", _ENCODER + 2),
        ):
            for name, part in zip(names, parts, strict=True):
                self.example[name] = torch.zeros(BATCH, part.shape[1], length, part.shape[3])
                self.input_axes[name] = {0: "batch", 2: axis}
        for name, part in zip(_names("present", "decoder", len(own) // 2), own, strict=True):
            self.output_shapes[name] = shape_of(part, {0: "batch", 2: "total"})

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = dict(zip(self.example, inputs, strict=True))
        own, cross = DynamicCache(), DynamicCache()
        for cache, names in ((own, self.past), (cross, self.cross)):
            pairs = zip(names[::2], names[1::2], strict=True)
            cache.layers = [layer_of(given[key], given[value]) for key, value in pairs]
        # With its keys and values given, only the shape of the encoder's output is read.
        sizes = given[self.cross[0]].shape
        theirs = {"position_ids": "decoder_position_ids", ENCODER_MASK: "attention_mask"}
        logits = self.model(
            decoder_input_ids=given["input_ids"],
            decoder_attention_mask=given["attention_mask"],
            encoder_outputs=self.result_class(torch.zeros(sizes[0], sizes[2], self.width)),
            past_key_values=EncoderDecoderCache(own, cross),
            use_cache=True,
            **{name: given[ours] for ours, name in theirs.items() if ours in given},
        ).logits
        return logits, *_tensors(own)


def weightless_graphs(
    checkpoint: Checkpoint, tracer: Callable[[Traceable], ir.Model]
) -> list[ir.Model]:
    """The decoder and the encoder. Raises unless they match the model on shapes not traced."""
    with quiet(), torch.no_grad():
        encoder = CrossKeys(checkpoint.model)
        if not isinstance(encoder.first.past_key_values, EncoderDecoderCache):
            raise SourceError(f"{checkpoint.folder} keeps no cache of cross-attention keys.")
        decoder = CrossDecoder(encoder)
        graphs = [tracer(decoder), tracer(encoder)]
    shape = list(encoder.example[encoder.name].shape)
    if encoder.axis is not None:
        shape[encoder.axis] = shape[encoder.axis] * 3 // 4
    source = encoder.sample(tuple(shape))
    ids = np.random.default_rng(0).integers(encoder.first.logits.shape[-1], size=(1, 8))
    ids[0] = without_padding(ids[0].tolist(), padding_token(checkpoint.model.config.to_dict()))
    expected = checkpoint.run(**{encoder.name: source}, decoder_input_ids=torch.from_numpy(ids))
    run_decoder, run_encoder = (_runner(checkpoint.bind(graph)) for graph in graphs)
    cross = run_encoder({encoder.name: source.numpy()})

    def error(padding: int) -> float:
        logits = _in_chunks(run_decoder, decoder, cross, ids, padding)
        return float(abs(logits - expected.logits.numpy()).max() / expected.logits.abs().max())

    if not (unpadded := error(0)) <= 2e-3:
        raise ValueError(f"the graph's logits differ from the model's by {unpadded:.2g}")
    if "position_ids" not in decoder.example and error(2) <= 1e-4:
        # Only distances matter to it. With this input, the concat layout batches unequal pasts.
        graphs[0].graph.inputs.append(ir.val("position_ids", INT64, ("batch", "new")))
    return graphs


Feeds = dict[str, np.ndarray]


def _runner(model: ir.Model) -> Callable[[Feeds], Feeds]:
    inputs = model.graph.inputs
    evaluate = Evaluator(inputs, model.graph.outputs, model.opset_imports)

    def run(feeds: Feeds) -> Feeds:
        results = evaluate({value: feeds[name_of(value)] for value in inputs})
        return {name_of(value): array for value, array in results.items()}

    return run


def _in_chunks(
    run: Callable[[Feeds], Feeds],
    decoder: CrossDecoder,
    cross: Feeds,
    ids: np.ndarray,
    padding: int,
) -> np.ndarray:
    """The logits of `ids` `[1, 8]`, after so many masked columns."""
    feeds = cross | {ENCODER_MASK: np.ones((1, cross[decoder.cross[0]].shape[2]), np.int64)}
    for name in decoder.past:
        _, heads, _, size = decoder.example[name].shape
        feeds[name] = np.zeros((1, heads, padding, size), np.float32)
    logits = []
    for start, stop in ((0, 5), (5, 7), (7, 8)):
        feeds["input_ids"], feeds["position_ids"] = ids[:, start:stop], np.arange(start, stop)[None]
        feeds["attention_mask"] = (np.arange(-padding, stop) >= 0).astype(np.int64)[None]
        found, *presents = run(feeds).values()
        feeds |= dict(zip(decoder.past, presents, strict=True))
        logits.append(found)
    return np.concatenate(logits, axis=1)
