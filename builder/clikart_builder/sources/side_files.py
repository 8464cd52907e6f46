"""The files beside a model that say what it is, or that it was changed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from clikart_builder.graph.quantized import Dequantized
from clikart_builder.model_files import SourceError, read_json

ADAPTER_CONFIG = "adapter_config.json"
QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
QUANTIZATION_FILES = ("hf_quant_config.json", "quant_config.json", "quantize_config.json")
# The settings that a build reads. Null always means unset.
_CONFIG_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "text_config rope_parameters rope_scaling quantization_config": ((dict,), "an object"),
    "layer_types": ((list,), "a list"),
    "model_type rope_type": ((str,), "a name"),
    "use_sliding_window": ((bool,), "true or false"),
    "attn_logit_softcapping": ((int, float), "a number"),
    # Some models give a list of windows, one for each layer.
    "sliding_window": ((int, list), "a whole number"),
    "max_position_embeddings original_max_position_embeddings": ((int,), "a whole number"),
    "n_positions max_target_positions max_seq_len num_hidden_layers": ((int,), "a whole number"),
}


def check_config(config: dict[str, Any], name: str) -> None:
    for keys, (types, wanted) in _CONFIG_TYPES.items():
        for key in keys.split():
            if config.get(key) is not None and not isinstance(config[key], types):
                raise SourceError(
                    f"In the config.json of {name}, {key} must be {wanted}, not {config[key]!r}."
                )
    for key in ("text_config", "rope_parameters", "rope_scaling"):
        if config.get(key):
            check_config(config[key], name)


def declared_quantization(folders: Sequence[Path], config: dict[str, Any]) -> str | None:
    """Where the model's files say that its weights are quantized, if they do."""
    for key in QUANTIZATION_KEYS:
        if settings := config.get(key):
            method = settings.get("quant_method") if isinstance(settings, dict) else None
            return f"config.json ({method or key})"
    for file in (folder / name for folder in folders for name in QUANTIZATION_FILES):
        # transformers.js has a quantize_config.json too, about the other files of its folder.
        settings = read_json(file)
        if any(map(settings.get, ("bits", "w_bit", "quantization", "quant_method", "quant_algo"))):
            return file.name
    return None


def refuse_adapter_beside(onnx: Path, folders: Sequence[Path]) -> None:
    for folder in folders:
        for file in (*folder.glob(ADAPTER_CONFIG), *folder.glob("[!.]*.onnx_adapter")):
            raise SourceError(
                f"{file} is an adapter, and {onnx.name} may or may not include it. If it does, or "
                "you want the model without it, move the adapter away. Otherwise build the "
                "transformers checkpoint with --adapter."
            )


def refuse_lost_scales(onnx: Path, model: ir.Model, declared: str | None) -> None:
    """An exporter that does not know a format takes its codes for weights."""
    marks = ("Quant", "NBits", "Integer", "QLinear", "QMoE", "Bnb4", "FP8", "FP4")
    kinds = {node.op_type for node in model.graph.all_nodes()}
    weights = (value.const_value for value in model.graph.initializers.values())
    if any(isinstance(weight, Dequantized) for weight in weights):
        return
    if declared and not any(mark in kind for kind in kinds for mark in marks):
        raise SourceError(
            f"{declared} declares quantized weights, but {onnx} has none: the exporter may have "
            "dropped their scales. Build the checkpoint itself, or pass `--follow graph` to build "
            "the file as it is."
        )
