"""Finds a checkpoint's quantization method, and puts its weights in place of their tensors."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.filesize import decimal
from transformers.pytorch_utils import Conv1D

from clikart_builder.graph.quantized import Quantized
from clikart_builder.model_files import SourceError, first_line, read_json
from clikart_builder.sources.quantized.adapted import Adapted
from clikart_builder.sources.quantized.compressed_tensors import compressed_tensors, unstacked
from clikart_builder.sources.quantized.converted import Experts
from clikart_builder.sources.quantized.floats import fp8, mxfp4
from clikart_builder.sources.quantized.gptq import awq, gptq
from clikart_builder.sources.quantized.modelopt import modelopt
from clikart_builder.sources.quantized.module import Module, QuantizedWeight, Settings, Unsupported
from clikart_builder.sources.weights import Weight, Weights

_METHODS: dict[str, Callable[[Settings, Weights], Iterator[tuple[Module, Quantized]]]] = {
    "awq": awq,
    "compressed-tensors": compressed_tensors,
    "fbgemm_fp8": fp8,
    "fp8": fp8,
    "gptq": gptq,
    "modelopt": modelopt,
    "mxfp4": mxfp4,
}
# These quantize the cache or a module's output. The build measures its own scales for an FP8 cache.
_NOT_WEIGHTS = re.compile(r"\.((k|v|q|kv|prob|output)_(scale|zero_point)|[kv]_proj\.[kv]_bias)$")


def decode_quantized(
    folder: Path, config: dict[str, Any], stored: Weights
) -> tuple[str | None, Weights]:
    """The method, and the weights. Which are quantized is read from their tensors alone."""
    if (settings := _settings(folder, config)) is None:
        return None, stored
    method = str(settings.get("quant_method")).lower()
    stored = unstacked(stored) if method == "compressed-tensors" else stored
    weights = dict(stored)
    try:
        if method not in _METHODS:
            raise Unsupported(f"the quant_method {settings.get('quant_method')!r}")
        for module, quantized in _METHODS[method](settings, stored):
            weights |= _in_place(module, quantized, weights)
    except Unsupported as error:
        raise SourceError(
            f"{folder} is quantized in a way that is not supported: it has {error}. The formats "
            "that build are compressed-tensors, ModelOpt, GPTQ, AWQ, FP8 and MXFP4. Or build the "
            "16-bit model with --quantize."
        ) from None
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, re.error) as error:
        raise SourceError(
            f"The {method} quantization config of {folder} is damaged, or does not fit its "
            f"weights: {first_line(error)}. Download or save the checkpoint again."
        ) from error
    for name in [name for name in weights if _NOT_WEIGHTS.search(name)]:
        owner = name.rpartition(".")[0] + "."
        if near := next((k for k in weights if k.startswith(owner) and k.endswith("weight")), None):
            sources = weights[near].sources + weights.pop(name).sources
            weights[near] = replace(weights[near], sources=sources)
    return method, weights


def as_in_model(model: Any, weights: Weights) -> Weights:
    """GPT-2's Conv1D has its weight as `[K, N]`, which quantizers store like any linear layer's."""
    for name, module in model.named_modules():
        weight = weights.get(f"{name}.weight")
        if isinstance(module, Conv1D) and isinstance(weight, QuantizedWeight):
            as_linear = weight.shape != module.weight.shape or _others_are_linear(model, weights)
            weights[f"{name}.weight"] = QuantizedWeight.of(
                weight.quantized, weight.sources, as_linear
            )
    return weights


def is_quantized(weight: Weight) -> bool:
    return isinstance(weight, QuantizedWeight | Experts | Adapted)


def quantization_notes(weights: Weights, decoded: Weights) -> list[str]:
    """What became of the `decoded` tensors, where that costs memory or time."""
    sources = {weight.sources[0] for weight in decoded.values() if is_quantized(weight)}
    floats = [n for n, w in weights.items() if sources & {*w.sources} and not is_quantized(w)]
    adapted, notes = sum(isinstance(weight, Adapted) for weight in weights.values()), []
    if adapted:
        notes.append(
            f"{adapted} quantized weights keep their size, with the adapter's two small products "
            "beside each. That is exact, and slower than a model quantized after the merge."
        )
    if floats:
        size = decimal(2 * sum(math.prod(weights[name].shape) for name in floats))
        notes.append(
            f"{len(floats)} quantized weights, such as {floats[0]}, become floats, which take "
            f"{size} in 16 bits: an adapter changes them, or transformers joins or rearranges them."
        )
    return notes


def _others_are_linear(model: Any, weights: Weights) -> bool:
    """A square weight does not show how it lies, so the others decide."""
    return not any(
        weight.quantized.shape == module.weight.shape != module.weight.shape[::-1]
        for name, module in model.named_modules()
        if isinstance(module, Conv1D)
        and isinstance(weight := weights.get(f"{name}.weight"), QuantizedWeight)
    )


def _in_place(module: Module, quantized: Quantized, weights: Weights) -> Weights:
    for name in module.used:
        weights.pop(name, None)
    sources = tuple(source for name in module.used for source in module.stored[name].sources)
    # Older GPTQ gives every layer a bias, of zeros where the model has none.
    if (bias := weights.get(f"{module.prefix}bias")) and not bias.read().any():
        sources += bias.sources
    name = f"{module.prefix}weight" if module.prefix.endswith(".") else module.name
    return {name: QuantizedWeight.of(quantized, sources, module.transposed)}


def _settings(folder: Path, config: dict[str, Any]) -> Settings | None:
    """Older tools write a file of their own, and leave config.json alone."""
    own = read_json(folder / "hf_quant_config.json").get("quantization")
    if isinstance(own, dict):
        return own | {"quant_method": "modelopt"}
    for holder in (config, config.get("text_config") or {}):
        if stated := holder.get("quantization_config") or holder.get("compression_config"):
            if not isinstance(stated, dict):
                raise SourceError(f"The quantization_config of {folder} must be an object.")
            return ({"quant_method": "modelopt"} if "quant_algo" in stated else {}) | stated
    for file, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if stated := read_json(folder / file):
            return {"quant_method": method} | stated
    return None
