"""Loads a transformers checkpoint, exports it, and checks the export against the model."""

import gc
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
import transformers

from clikart_builder.model_files import (
    SourceError,
    checkpoint_files,
    clean_view,
    first_line,
    read_json,
    refuse_lfs_pointer,
)
from clikart_builder.sources.tracing import CachedDecoder, save, trace, trace_symbolically


class Example(NamedTuple):
    """A batch `[B, n]` that the export runs in `chunks`, and the model's own logits for it."""

    ids: np.ndarray
    mask: np.ndarray
    positions: np.ndarray
    chunks: tuple[int, ...]
    logits: np.ndarray


def export(folder: Path, target: Path, *, trust_remote_code: bool = False) -> None:
    """Writes the checkpoint in `folder` as a float32 decoder with past and present tensors.

    The TorchScript tracer is about ten times faster than torch.export, but freezes any branch that
    depends on a size or a value. So its graph must match the model on shapes that it never saw.
    If it does not, torch.export has its turn.
    """
    for tracer in (trace, trace_symbolically):
        try:
            with _quiet(), torch.no_grad():
                examples = _write(tracer, folder, target, trust_remote_code)
            gc.collect()  # The check loads the weights again, so the model goes first.
            _check(target, examples)
            return
        except (SourceError, OSError, MemoryError):
            raise
        except Exception as error:  # tracers fail in too many ways to list
            cause = first_line(error)
        gc.collect()
    raise SourceError(
        f"Could not export {folder} to ONNX: {cause}. Export it with optimum or onnxruntime-genai, "
        "and build the .onnx file."
    )


def _write(
    tracer: Callable[[CachedDecoder], ir.Model], folder: Path, target: Path, trust_remote_code: bool
) -> list[Example]:
    decoder = CachedDecoder(_load(folder, trust_remote_code), name=str(folder))
    examples = _examples(decoder.model)
    save(tracer(decoder), target)
    return examples


def _load(folder: Path, trust_remote_code: bool) -> Any:
    config = read_json(folder / "config.json")
    if not config:
        raise SourceError(f"{folder} has weights but no config.json, which an export needs.")
    if config.get("is_encoder_decoder"):
        raise SourceError(
            f"{folder} is an encoder-decoder. Export it with `optimum-cli export onnx`, and build "
            "its decoder with --layout concat."
        )
    weights = checkpoint_files(folder)
    for file in weights:
        refuse_lfs_pointer(file)
    pickled = weights[0].suffix != ".safetensors"
    has_code = "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING
    if (pickled or has_code) and not trust_remote_code:
        risk = "pickled weights" if pickled else "its own Python code"
        raise SourceError(
            f"{folder} needs {risk} to load, which can run anything. If you trust it, pass "
            "--trust-remote-code."
        )

    with clean_view(folder) as view:
        try:
            # Eager attention is the one form that keeps softcap and sinks.
            model, loading = transformers.AutoModelForCausalLM.from_pretrained(
                view,
                dtype=torch.float32,
                attn_implementation="eager",
                trust_remote_code=trust_remote_code,
                use_safetensors=not pickled,
                output_loading_info=True,
            )
        except Exception as error:
            cause = first_line(error).replace(str(view), str(folder))
            raise SourceError(
                f"Cannot load {folder} as a causal language model: {cause}."
            ) from error
    # transformers fills missing weights at random, and only warns.
    if missing := sorted(loading["missing_keys"]):
        raise SourceError(
            f"{folder} lacks {len(missing)} of a causal language model's weights, such as "
            f"{missing[0]}. Use the complete checkpoint."
        )
    # The default loops over the experts that were chosen, which no graph can follow.
    model.set_experts_implementation("batched_mm")
    return model.eval()


def _examples(model: Any) -> list[Example]:
    """A left-padded batch fed in chunks, and one sequence at the model's last positions."""
    config = model.config.get_text_config()
    ids = np.random.default_rng(0).integers(
        model.get_input_embeddings().num_embeddings, size=(3, 8)
    )
    mask = (np.arange(8) >= np.array([[0], [2], [1]])).astype(np.int64)
    near = (mask.cumsum(axis=1) - 1).clip(0)
    far = near[:1] + (getattr(config, "max_position_embeddings", None) or 8) - 8
    examples = []
    for rows, positions, chunks in ((3, near, (5, 2, 1)), (1, far, (8,))):
        logits = model(
            input_ids=torch.from_numpy(ids[:rows]),
            attention_mask=torch.from_numpy(mask[:rows]),
            position_ids=torch.from_numpy(positions),
        ).logits
        examples.append(Example(ids[:rows], mask[:rows], positions, chunks, logits.numpy()))
    return examples


def _check(path: Path, examples: list[Example]) -> None:
    options = onnxruntime.SessionOptions()
    # Unoptimized, the session starts sooner and reads the weights in place.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    shapes = {tensor.name: tensor.shape for tensor in session.get_inputs()}
    kv = [name for name in shapes if name.startswith("past")]

    for example in examples:
        past = [np.zeros((len(example.ids), shapes[n][1], 0, shapes[n][3]), np.float32) for n in kv]
        stop = 0
        for count in example.chunks:
            start, stop = stop, stop + count
            feeds = {
                "input_ids": example.ids[:, start:stop],
                "attention_mask": example.mask[:, :stop],
                "position_ids": example.positions[:, start:stop],
                **dict(zip(kv, past, strict=True)),
            }
            logits, *past = session.run(None, {name: feeds[name] for name in shapes})
            real = example.mask[:, start:stop] == 1
            error = np.abs(logits - example.logits[:, start:stop])[real].max()
            if not error <= 2e-3 * np.abs(example.logits).max():
                raise ValueError(f"the graph's logits differ from the model's by {error:.2g}")


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides the tracers' warnings. They are about what `_check` then tests."""
    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    try:
        # When it fails, the TorchScript exporter prints its whole graph, whatever `verbose` says.
        with warnings.catch_warnings(action="ignore"), patch.object(torch._C, "_jit_onnx_log"):
            yield
    finally:
        logging.disable(logging.NOTSET)
        if had_bars:
            transformers.logging.enable_progress_bar()
