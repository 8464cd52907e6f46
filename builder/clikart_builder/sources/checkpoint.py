"""Opens a transformers checkpoint, and leaves its weights on disk."""

import inspect
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial, update_wrapper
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
    clean_view,
    digest_of,
    first_line,
    read_json,
)
from clikart_builder.sources.adapters import Adapter
from clikart_builder.sources.leftovers import TOWERS, account_for, other_files
from clikart_builder.sources.parameters import Naming, by_parameter
from clikart_builder.sources.quantized.converted import keep_quantized
from clikart_builder.sources.quantized.decode import (
    as_in_model,
    decode_quantized,
    quantization_notes,
)
from clikart_builder.sources.quantized.split import join_split
from clikart_builder.sources.shards import shards_of
from clikart_builder.sources.side_files import (
    ADAPTER_CONFIG,
    QUANTIZATION_FILES,
    declared_quantization,
)
from clikart_builder.sources.weightless import RealWeights, computed_weights, empty_parameters, fill
from clikart_builder.sources.weights import Weight, Weights, read_weights

_SETTINGS = ("config.json", *QUANTIZATION_FILES)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    model: Any
    """transformers' own, in float32. Its large weights are zeros, except within `real_weights`."""
    weights: Weights
    """By parameter name. The export and the oracle both take every value from here."""
    files: list[Path]
    """All that make the model what it is."""
    notes: list[str]
    """What was skipped or merged."""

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
                buffer = buffers[name]
                buffer = buffer.float() if buffer.dtype == torch.bfloat16 else buffer
                replace(value, constant(ir.Tensor(buffer.numpy().copy())))
            elif name not in parameters:
                inputs.append(value)
            elif value.uses():  # An encoder's weights may be absent, unless text needs them too.
                raise SourceError(f"{self.folder} lacks {name}. Use the complete checkpoint.")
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


def load_checkpoint(
    folder: Path, *, adapter: Path | None = None, trust_remote_code: bool = False
) -> Checkpoint:
    """`adapter` is a PEFT folder. One that lies in `folder` itself need not be given."""
    config, files = read_json(folder / "config.json"), shards_of(folder)
    _check_loadable(folder, config, files, trust_remote_code)
    stored, lora = read_weights(files), _adapter(folder, adapter, trust_remote_code)
    notes, further = other_files(folder, files, stored)
    with clean_view(folder) as view, _loading(folder, view):
        model = _empty_model(view, trust_remote_code, lora.vocab if lora else None)
    method, decoded = decode_quantized(folder, config, stored)
    if decoded == stored and (declared := declared_quantization([folder], config)):
        raise SourceError(
            f"In {folder}, {declared} declares a quantization that cannot be read. Build the model "
            "from before it was quantized."
        )
    weights = _look_up(folder, model, decoded, method, lora)
    weights = computed_weights(model, weights) | weights
    _check_complete(folder, model, weights)
    filled = [name for name, weight in stored.items() if all(weight.shape)]
    notes += account_for(folder, model, [*filled, *further], weights)
    _check_types(folder, model, weights)
    if "auto_map" in config and type(model).__module__.startswith("transformers."):
        notes.append(f"Skipped the model's own code, for transformers' {type(model).__name__}.")
    if lora is not None:
        notes.append(f"Merged the adapter {lora.folder}.")
    notes += quantization_notes(weights, decoded)
    fill(model, weights)
    files += [path for name in _SETTINGS if (path := folder / name).is_file()]
    files += sorted(folder.glob("*.py")) if trust_remote_code else []
    return Checkpoint(folder, model, weights, files + (lora.files if lora else []), notes)


def _adapter(folder: Path, given: Path | None, trust_remote_code: bool) -> Adapter | None:
    beside = (folder / ADAPTER_CONFIG).exists() or any(folder.glob("adapter_model.*"))
    if beside and given and not given.samefile(folder):
        raise SourceError(
            f"{folder} holds an adapter of its own, and {given} is another. Only one can be "
            "merged: move the first away, or leave out --adapter."
        )
    home = folder if beside else given
    return Adapter(home, trust_remote_code=trust_remote_code) if home else None


def _look_up(
    folder: Path, model: Any, stored: Weights, method: str | None, lora: Adapter | None
) -> Weights:
    """The one place where a parameter gets its value."""
    naming = Naming(model)
    if lora is not None:  # Its changes to what is converted, such as one expert, go in first.
        stored = lora.merge(stored, model, lambda name: None if naming.renamed(name) else name)
    stored = join_split(model, stored, method)
    with _loading(folder):
        weights = as_in_model(model, by_parameter(model, stored))
    weights = keep_quantized(model, stored, weights)
    if lora is not None:
        weights = lora.merge(weights, model, naming.renamed)
        lora.check_merged()
    return weights


def _check_loadable(folder: Path, config: dict[str, Any], files: list[Path], trusted: bool) -> None:
    if not config:
        raise SourceError(f"{folder} has weights but no config.json, which an export needs.")
    pickled = files[0].suffix != ".safetensors"
    has_code = "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING
    if (pickled or has_code) and not trusted:
        risk = "pickled weights" if pickled else "its own Python code"
        raise SourceError(
            f"{folder} needs {risk} to load, which can run anything. If you trust it, pass "
            "--trust-remote-code."
        )


def _empty_model(folder: Path, trust_remote_code: bool, vocab: int | None) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if vocab:
        config.get_text_config().vocab_size = vocab
    auto = transformers.AutoModelForCausalLM
    if "text_config" in config.sub_configs and type(config) not in auto._model_mapping:
        auto = transformers.AutoModelForImageTextToText
    if config.is_encoder_decoder:
        autos = (transformers.AutoModelForSpeechSeq2Seq, transformers.AutoModelForImageTextToText)
        auto = next((a for a in autos if type(config) in a._model_mapping), None)
        auto = auto or transformers.AutoModelForSeq2SeqLM
    with empty_parameters(), _optional_towers(config):
        # Eager attention is the one form that keeps softcap and sinks.
        model = auto.from_config(
            config,
            dtype=torch.float32,
            attn_implementation="eager",
            trust_remote_code=trust_remote_code,
        )
    model.set_experts_implementation("eager")
    if "cache" in inspect.signature(model.forward).parameters:
        # Not a closure: a copy of the model would then run the original's weights.
        model.forward = update_wrapper(partial(_renaming_cache, model.forward), model.forward)
    return model.eval()


def _optional_towers(config: Any) -> AbstractContextManager[Any]:
    """Text needs no library that only an image encoder imports, as Gemma 3n's does timm."""
    make = transformers.AutoModel.from_config

    def tower(own: Any, **options: Any) -> Any:
        try:
            return make(own, **options)
        except ImportError:
            if config.is_encoder_decoder or own is config.get_text_config():
                raise
            return torch.nn.Module()

    return patch.object(transformers.AutoModel, "from_config", tower)


def _renaming_cache(
    forward: Callable[..., Any], *args: Any, past_key_values: Any = None, **kwargs: Any
) -> Any:
    """transformers now calls it `cache`, and its newest models ignore the old name."""
    return forward(*args, **{"cache": past_key_values} | kwargs)


def _check_complete(folder: Path, model: Any, weights: Weights) -> None:
    wanted = model.state_dict()
    optional = "|".join([TOWERS.pattern, *(model._keys_to_ignore_on_load_missing or ())])
    lacking = sorted(name for name in wanted if name not in weights)
    if missing := [
        name
        for name in lacking
        if not (TOWERS.search(name) if wanted[name].is_meta else re.search(optional, name))
    ]:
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


def _check_types(folder: Path, model: Any, weights: Weights) -> None:
    wanted = model.state_dict()
    for name, weight in weights.items():
        if wanted[name].is_floating_point() and not weight.dtype.is_floating_point:
            raise SourceError(
                f"In {folder}, {weight.sources[0]} holds quantized values ({weight.dtype}) with no "
                "scales. Use the complete checkpoint, with the config that the quantizer saved."
            )


@contextmanager
def _loading(folder: Path, view: Path | None = None) -> Iterator[None]:
    try:
        with quiet():
            yield
    except Exception as error:  # a model's code may raise anything
        cause = first_line(error).replace(str(view or folder), str(folder))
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
