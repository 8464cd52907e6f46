"""Opens a transformers checkpoint, and leaves its weights on disk."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import torch
import transformers

from clikart_builder.decoder.normalize import upgrade_opset
from clikart_builder.graph.edit import attribute, constant, extract, replace, tidy
from clikart_builder.model_files import (
    SourceError,
    checkpoint_files,
    clean_view,
    digest_of,
    first_line,
    read_json,
)
from clikart_builder.sources.parameters import by_parameter
from clikart_builder.sources.weightless import RealWeights, empty_parameters, fill
from clikart_builder.sources.weights import Weight, Weights, read_weights

_SETTINGS = ("config.json", "hf_quant_config.json", "quant_config.json", "quantize_config.json")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    model: Any
    """transformers' own, in float32. Its large weights are zeros, except within `real_weights`."""
    weights: Weights
    """By parameter name. The export and the oracle both take every value from here."""
    files: list[Path]
    """All that make the model what it is."""

    @cached_property
    def digest(self) -> str:
        return digest_of(self.files)

    @contextmanager
    def real_weights(self) -> Iterator[None]:
        with quiet(), torch.no_grad(), RealWeights(self.model, self.weights):
            yield

    def run(self, **inputs: Any) -> Any:
        """The model's own output. It reads one weight at a time."""
        with self.real_weights():
            return self.model(**inputs)

    def bind(self, weightless: ir.Model) -> ir.Model:
        """A copy of a traced graph, with lazy weights in place of the inputs that name them."""
        model = tidy(weightless)
        upgrade_opset(model)
        buffers = dict(self.model.named_buffers(remove_duplicate=False))
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        inputs, placeholders = [], dict[Weight, ir.Value]()
        for value in model.graph.inputs:
            if weight := self.weights.get(name := str(value.name)):
                if placeholders.setdefault(weight, value) is not value:
                    replace(value, placeholders[weight])
            elif name in buffers:
                replace(value, constant(ir.Tensor(buffers[name].numpy().copy())))
            elif name not in parameters:
                inputs.append(value)
        for weight, value in placeholders.items():
            if value.uses():
                weight.bind(*_as_read(value, weight))
        return extract(inputs, model.graph.outputs, model.opset_imports)


def _as_read(value: ir.Value, weight: Weight) -> tuple[ir.Value, bool]:
    """A matrix that is only ever transposed is bound transposed."""
    first, *others = value.consumers()
    flips = first.op_type == "Transpose" and attribute(first, "perm", [1])[0] == 1
    if others or not flips or len(weight.shape) != 2:
        return value, False
    flipped = first.outputs[0]
    flipped.name, flipped.type = value.name, value.type
    return flipped, True


def load_checkpoint(folder: Path, *, trust_remote_code: bool = False) -> Checkpoint:
    config = read_json(folder / "config.json")
    files = checkpoint_files(folder)
    _check_loadable(folder, config, files, trust_remote_code)
    stored = read_weights(files)
    with _loading(folder), clean_view(folder) as view:
        model = _empty_model(view, trust_remote_code)
    weights = _look_up(folder, config, model, stored)
    _check_complete(folder, model, weights)
    fill(model, weights)
    code = sorted(folder.glob("*.py")) if trust_remote_code else []
    settings = [path for name in _SETTINGS if (path := folder / name).is_file()]
    return Checkpoint(folder, model, weights, [*files, *settings, *code])


Decoding = Callable[[Path, dict[str, Any], Weights], Weights]
DECODINGS: list[Decoding] = []
"""Each takes the folder, `config.json` and the weights under the checkpoint's own names. It returns
them with those that it understands replaced, such as a module's packed values and scales by one
`Weight` named `MODULE.weight`, whose `sources` list them."""


def _look_up(folder: Path, config: dict[str, Any], model: Any, stored: Weights) -> Weights:
    """The one place where a parameter gets its value."""
    for decode in DECODINGS:
        stored = decode(folder, config, stored)
    with _loading(folder):
        return by_parameter(model, stored)


def _check_loadable(folder: Path, config: dict[str, Any], files: list[Path], trusted: bool) -> None:
    if not config:
        raise SourceError(f"{folder} has weights but no config.json, which an export needs.")
    if config.get("is_encoder_decoder"):
        raise SourceError(
            f"{folder} is an encoder-decoder. Export it with `optimum-cli export onnx`, and build "
            "its decoder with --layout concat."
        )
    pickled = files[0].suffix != ".safetensors"
    has_code = "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING
    if (pickled or has_code) and not trusted:
        risk = "pickled weights" if pickled else "its own Python code"
        raise SourceError(
            f"{folder} needs {risk} to load, which can run anything. If you trust it, pass "
            "--trust-remote-code."
        )


def _empty_model(folder: Path, trust_remote_code: bool) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    auto = transformers.AutoModelForCausalLM
    if "text_config" in config.sub_configs and type(config) not in auto._model_mapping:
        auto = transformers.AutoModelForImageTextToText
    with empty_parameters():
        # Eager attention is the one form that keeps softcap and sinks.
        model = auto.from_config(
            config,
            dtype=torch.float32,
            attn_implementation="eager",
            trust_remote_code=trust_remote_code,
        )
    model.set_experts_implementation("eager")
    return model.eval()


def _check_complete(folder: Path, model: Any, weights: Weights) -> None:
    wanted = model.state_dict()
    if missing := sorted(name for name in wanted if name not in weights):
        raise SourceError(
            f"{folder} lacks {len(missing)} of a causal language model's weights, such as "
            f"{missing[0]}. Use the complete checkpoint."
        )
    for name, weight in weights.items():
        if weight.shape != (shape := tuple(wanted[name].shape)):
            raise SourceError(
                f"In {folder}, {weight.sources[0]} gives {name} the shape {list(weight.shape)}, "
                f"but config.json needs {list(shape)}. Use the config that belongs to the weights."
            )


@contextmanager
def _loading(folder: Path) -> Iterator[None]:
    try:
        with quiet():
            yield
    except Exception as error:  # a model's code may raise anything
        cause = first_line(error)
        raise SourceError(f"Cannot load {folder} as a causal language model: {cause}.") from error


@contextmanager
def quiet() -> Iterator[None]:
    """Hides the warnings of transformers and the tracers. They are about what is then checked."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        # When it fails, the TorchScript exporter prints its whole graph, whatever `verbose` says.
        with warnings.catch_warnings(action="ignore"), patch.object(torch._C, "_jit_onnx_log"):
            yield
    finally:
        logging.disable(before)
