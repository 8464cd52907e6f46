"""Exports a checkpoint without its weights, and checks the export against the model."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir
import torch
from transformers import Cache

from clikart_builder.decoder.routers import choices
from clikart_builder.graph.edit import tidy
from clikart_builder.graph.evaluate import Evaluator
from clikart_builder.graph.files import write_model
from clikart_builder.model_files import SourceError, first_line
from clikart_builder.sources import encoder_decoder
from clikart_builder.sources.cached_decoder import CachedDecoder, Traceable, shape_of
from clikart_builder.sources.checkpoint import Checkpoint, load_checkpoint, quiet
from clikart_builder.sources.tracing import trace, trace_symbolically

T = TypeVar("T")
Tracer = Callable[[Traceable], ir.Model]


class Example(NamedTuple):
    """A batch `[B, n]` that the export runs in `chunks`, and the model's own logits for it."""

    ids: np.ndarray
    mask: np.ndarray
    positions: np.ndarray
    chunks: tuple[int, ...]
    logits: np.ndarray


def export(folder: Path, target: Path, *, trust_remote_code: bool = False) -> None:
    """Writes the checkpoint in `folder` as a float32 decoder, with its weights beside it."""
    checkpoint = load_checkpoint(folder, trust_remote_code=trust_remote_code)
    write_model(checkpoint.bind(weightless_graph(checkpoint)), target)


def weightless_graph(checkpoint: Checkpoint) -> ir.Model:
    """A float32 decoder with past and present tensors, for `Checkpoint.bind`."""
    return _with_either_tracer(checkpoint, _decoder_graph)


def weightless_graphs(checkpoint: Checkpoint) -> list[ir.Model]:
    """The decoder, and then the encoder if there is one."""
    if checkpoint.model.config.is_encoder_decoder:
        return _with_either_tracer(checkpoint, encoder_decoder.weightless_graphs)
    return [weightless_graph(checkpoint)]


def _decoder_graph(checkpoint: Checkpoint, tracer: Tracer) -> ir.Model:
    with quiet(), torch.no_grad():
        decoder = CachedDecoder(checkpoint.model, name=str(checkpoint.folder))
        examples = _examples(checkpoint)
        graph = tracer(decoder)
    try:
        _check(checkpoint.bind(graph), decoder, examples)
    except ValueError as error:
        if tracer is trace_symbolically and not _is_same_in_chunks(checkpoint, examples[0]):
            raise SourceError(
                f"In transformers itself, {checkpoint.folder} gives a padded batch other logits in "
                "steps than at once, so no export can be proved equal to it."
            ) from error
        raise
    return graph


def _with_either_tracer(checkpoint: Checkpoint, make: Callable[[Checkpoint, Tracer], T]) -> T:
    """What `make` gives with the first tracer that it does not fail with.

    The TorchScript tracer is about ten times faster than torch.export, but freezes any branch that
    depends on a size or a value. So its graph must match the model on shapes that it never saw.
    If it does not, torch.export has its turn.
    """
    for tracer in (trace, trace_symbolically):
        try:
            return make(checkpoint, tracer)
        except (SourceError, OSError, MemoryError):
            raise
        except Exception as error:  # tracers fail in too many ways to list
            cause = first_line(error)
    raise SourceError(
        f"Could not export {checkpoint.folder} to ONNX: {cause}. Export it with optimum or "
        "onnxruntime-genai, and build the .onnx file."
    )


def _examples(checkpoint: Checkpoint) -> list[Example]:
    """A left-padded batch fed in chunks, and one sequence at the model's last positions."""
    model = checkpoint.model
    config = model.config.get_text_config()
    ids = np.random.default_rng(0).integers(
        model.get_input_embeddings().num_embeddings, size=(3, 8)
    )
    mask = (np.arange(8) >= np.array([[0], [2], [1]])).astype(np.int64)
    near = (mask.cumsum(axis=1) - 1).clip(0)
    far = near[:1] + (getattr(config, "max_position_embeddings", None) or 8) - 8
    examples = []
    for rows, positions, chunks in ((3, near, (5, 2, 1)), (1, far, (8,))):
        logits = checkpoint.run(
            input_ids=torch.from_numpy(ids[:rows]),
            attention_mask=torch.from_numpy(mask[:rows]),
            position_ids=torch.from_numpy(positions),
        ).logits
        examples.append(Example(ids[:rows], mask[:rows], positions, chunks, logits.numpy()))
    return examples


def _is_same_in_chunks(checkpoint: Checkpoint, example: Example) -> bool:
    cache, stop, parts = dict[str, Cache](), 0, []
    for count in example.chunks:
        start, stop = stop, stop + count
        output = checkpoint.run(
            input_ids=torch.from_numpy(example.ids[:, start:stop]),
            attention_mask=torch.from_numpy(example.mask[:, :stop]),
            position_ids=torch.from_numpy(example.positions[:, start:stop]),
            use_cache=True,
            **cache,
        )
        cache = {name: held for name, held in output.items() if isinstance(held, Cache)}
        parts.append(output.logits.numpy())
    errors = np.abs(np.concatenate(parts, axis=1) - example.logits)[example.mask == 1]
    return bool(errors.max() <= 2e-3 * np.abs(example.logits).max())


def _check(model: ir.Model, decoder: CachedDecoder, examples: list[Example]) -> None:
    for hook in decoder.hooks:
        hook.make_runnable(model)
    model = tidy(model)
    inputs, outputs = model.graph.inputs, {value.name: value for value in model.graph.outputs}
    evaluate = Evaluator(inputs, model.graph.outputs, model.opset_imports)
    states = [*decoder.states, *(state for hook in decoder.hooks for state in hook.states)]
    for example in examples:
        sizes: dict[int | str, int] = {"batch": len(example.ids), "past": 0}
        feeds = {
            state.name: state.example.new_zeros(
                [int(sizes.get(size, size)) for size in shape_of(state.example, state.axes)]
            ).numpy()
            for state in states
        }
        stop = 0
        for count in example.chunks:
            start, stop = stop, stop + count
            feeds["input_ids"] = example.ids[:, start:stop]
            feeds["attention_mask"] = example.mask[:, :stop]
            feeds["position_ids"] = example.positions[:, start:stop]
            results = evaluate({value: feeds[str(value.name)] for value in inputs})
            feeds |= {state.name: results[outputs[state.present]] for state in states}
            real = example.mask[:, start:stop] == 1
            errors = np.abs(results[outputs["logits"]] - example.logits[:, start:stop])[real].max(
                axis=-1
            )
            # Even float32 tips a router now and then.
            error = np.median(errors) if choices(model.graph) else errors.max()
            if not error <= 2e-3 * np.abs(example.logits).max():
                raise ValueError(f"the graph's logits differ from the model's by {error:.2g}")
