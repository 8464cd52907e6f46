"""Every tensor and file that changes a model is used, or the build stops and names it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from clikart_builder.model_files import SourceError
from clikart_builder.sources.parameters import Naming
from clikart_builder.sources.shards import indexed, weight_files
from clikart_builder.sources.weights import Weights, read_weights

TOWERS = re.compile(
    r"^(model\.)?(visual|(vision|audio)_(tower|model|encoder|adapter)|embed_(vision|audio)"
    r"|multi_modal_projector|mm_projector|connector|image_newline)(\.|$)"
)
_HARMLESS = {
    "the image or audio encoder": TOWERS,
    "the multi-token prediction head": re.compile(r"^(model\.)?mtp(_layers)?\."),
    "the value head of reinforcement learning": re.compile(r"^v_head\."),
    "tables that the model computes itself": re.compile(
        r"(rotary_emb\.(inv_freq|cos_cached|sin_cached)|position_ids"
        r"|(attn|attention)\.(bias|masked_bias|causal_mask))$"
    ),
}


def account_for(folder: Path, model: Any, stored: Iterable[str], weights: Weights) -> list[str]:
    """Describes the harmless tensors among `stored` that no weight uses, and refuses any other."""
    used = {
        source
        for name, weight in weights.items()
        if not TOWERS.search(name)
        for source in weight.sources
    }
    found, naming = defaultdict(list), Naming(model)
    for name in sorted(set(stored) - used):
        found[_excuse(name, model, naming)].append(name)
    if unused := found.pop(None, None):
        raise SourceError(
            f"{folder} holds {_some(unused)} that the model does not use. {_cause(unused, model)}"
        )
    return [f"Skipped {what}: {_some(names).rstrip(',')}." for what, names in found.items()]


def other_files(folder: Path, shards: list[Path], stored: Weights) -> tuple[list[str], list[str]]:
    """Of the weight files that transformers would not load: notes, and their further tensors."""
    notes, further = [], []
    listed = indexed(folder, shards[0].suffix)
    for file in sorted(set(weight_files(folder)) - set(shards)):
        # Mistral's own format has the same weights under other names.
        own = {} if file.name.startswith("consolidated") else read_weights([file])
        for name in own.keys() & stored.keys() if file in listed else ():
            if not torch.equal(own[name].read().float(), stored[name].read().float()):
                raise SourceError(
                    f"{folder} holds two checkpoints: {shards[0].name} and the shards of its "
                    f"index differ in {name}. Move the older one away."
                )
        further += [f"{name} (in {file.name})" for name in own if name not in stored]
        notes.append(f"Skipped {file.name}, which is not part of the checkpoint.")
    return notes, further


def _excuse(name: str, model: Any, naming: Naming) -> str | None:
    name, elsewhere, _ = name.partition(" (in ")
    parameter, tied = naming.target(name)[0], model.all_tied_weights_keys
    if not elsewhere and parameter in (*tied, *tied.values()):
        return "a copy of a tied weight"  # One with other values would have been used.
    for what, pattern in _HARMLESS.items():
        if pattern.search(name) or pattern.search(parameter or ""):
            return what
    config = model.config.get_text_config()
    extra = getattr(config, "num_nextn_predict_layers", None) or 0
    if 0 <= _layer_of(name) - _layer_count(model) < extra:
        return "the multi-token prediction head"
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    if any(re.search(pattern, name) for pattern in ignored):
        return "what transformers ignores for this model"
    return None


def _cause(unused: list[str], model: Any) -> str:
    if any("lora_" in name for name in unused):
        return "They are an adapter's. Save it with PEFT's save_pretrained, and give --adapter."
    if 0 < _layer_count(model) <= (last := max(map(_layer_of, unused))):
        return (
            f"They go up to layer {last}, but config.json has {_layer_count(model)} layers. Use "
            "the config that belongs to the weights."
        )
    if any(re.search("scale|zero|quant", name) for name in unused):
        return "They look like a quantizer's. Use the config that the quantizer saved with them."
    return "Use the config.json that belongs to the weights, or remove what does not belong."


def _layer_count(model: Any) -> int:
    return getattr(model.config.get_text_config(), "num_hidden_layers", 0)


def _layer_of(name: str) -> int:
    match = re.search(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.", name)
    return int(match[1]) if match else -1


def _some(names: list[str]) -> str:
    return f"{len(names)} tensors, such as {names[0]}," if names[1:] else names[0]
