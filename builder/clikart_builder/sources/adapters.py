"""Merges a PEFT LoRA into a checkpoint's weights, each when it is read."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from clikart_builder.model_files import SourceError, read_json
from clikart_builder.sources.quantized.adapted import Adapted
from clikart_builder.sources.quantized.module import QuantizedWeight
from clikart_builder.sources.side_files import ADAPTER_CONFIG
from clikart_builder.sources.weights import Weight, Weights, read_weights

# Settings that the merge follows, or that matter only to training. Any other must be unset.
_KNOWN = re.compile(
    "r|lora_(alpha|bias|dropout)|(alpha|rank|layers)_pattern|use_(dora|rslora)|bias|fan_in_fan_out"
    "|(target|exclude)_modules|modules_to_save|layers_to_transform|ensure_weight_tying"
    "|peft_(type|version)|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode"
    "|init_lora_weights|eva_config|megatron_core|qalora_group_size|runtime_config"
)
# The other ways to start, such as PiSSA, change the base's weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_PART = re.compile(
    r"(?P<module>.+?)\.(?P<part>lora_(embedding_)?[AB]|lora_magnitude_vector)(\.weight)?"
)
_MERGE_FIRST = "Merge it with PEFT's merge_and_unload, and build the saved model."


class Adapter:
    """Each change is made once, by `merge`. `check_merged` then refuses any that is left."""

    def __init__(self, folder: Path, *, trust_remote_code: bool = False) -> None:
        self.folder, self._config = folder, read_json(folder / ADAPTER_CONFIG)
        self._check_config()
        self.files = [folder / ADAPTER_CONFIG, _weights_file(folder, trust_remote_code)]
        self._changes: dict[str, Weights] = defaultdict(dict)
        """By parameter, its parts: A, B, vector, bias, or whole for one that is replaced."""
        for key, weight in read_weights(self.files[1:]).items():
            if ".original_module." in key:  # A copy of what the adapter replaces.
                continue
            name = re.sub(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save)\.", "", key)
            if match := _PART.fullmatch(name):
                self._changes[f"{match['module']}.weight"][match["part"].split("_")[-1]] = weight
            elif name.endswith(".lora_B.bias"):
                self._changes[name.replace(".lora_B.", ".")]["bias"] = weight
            else:
                self._changes[name]["whole"] = weight
        if not self._changes:
            raise SourceError(f"{self.files[1]} holds no tensors. Save the adapter again.")

    @property
    def vocab(self) -> int | None:
        """The rows of a head that it replaces. Training may have added tokens."""
        head = self._changes.get("lm_head.weight", {}).get("whole")
        return head.shape[0] if head else None

    def merge(self, weights: Weights, model: Any, name_in: Callable[[str], str | None]) -> Weights:
        """`name_in` gives the name in `weights` of what the adapter calls a parameter."""
        merged, modules = dict(weights), dict(model.named_modules())
        for name in list(self._changes):
            if (own := name_in(name)) and own in weights:
                by_input = isinstance(
                    modules.get(own.rpartition(".")[0]), Conv1D | torch.nn.Embedding
                )
                merged[own] = self._merged(name, weights[own], self._changes.pop(name), by_input)
        for name in merged if self._config.get("ensure_weight_tying") else ():
            tied = [other for other in weights if weights[other] is weights[name]]
            if len({merged[other] is weights[other] for other in tied}) > 1:
                raise self._refusal(f"it ties {' and '.join(tied)}, but holds only one")
        return merged

    def check_merged(self) -> None:
        for name, parts in self._changes.items():
            raise SourceError(
                f"The adapter {self.folder} holds {next(iter(parts.values())).sources[0]}, but the "
                f"model has no {name}. Use the base that it was trained on."
            )

    def _merged(self, name: str, base: Weight, parts: Weights, by_input: bool) -> Weight:
        """A matrix is `[outputs, inputs]`, or the reverse if it is stored `by_input`."""
        whole, module = parts.pop("whole", base), name.rpartition(".")[0]
        if not parts:
            return Weight(whole.shape, whole.dtype, whole.read, base.sources)
        rank = self._setting("rank_pattern", module, "r")
        alpha = self._setting("alpha_pattern", module, "lora_alpha")
        scale = alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
        shape = whole.shape[::-1] if by_input else whole.shape
        wanted = (
            {"bias": shape} if len(shape) == 1 else {"A": (rank, *shape[1:]), "B": (shape[0], rank)}
        )
        if self._config.get("use_dora") and len(shape) == 2:
            wanted["vector"] = shape[:1]
        if (found := {part: weight.shape for part, weight in parts.items()}) != wanted:
            raise SourceError(
                f"The adapter {self.folder} does not fit {module}: it holds {found}, and its "
                f"config and the model need {wanted}. Use the base that it was trained on."
            )

        def summed() -> torch.Tensor:
            own = {part: weight.read().float() for part, weight in parts.items()}
            value = whole.read().to(torch.float32, copy=True)
            if "bias" in own:
                return value.add_(own["bias"], alpha=scale)
            (value.T if by_input else value).addmm_(own["B"], own["A"], alpha=scale)
            return value

        @cache
        def lengths() -> torch.Tensor:
            """DoRA gives each output's weights a length of their own."""
            return parts["vector"].read().float() / summed().norm(dim=0 if by_input else 1)

        def read() -> torch.Tensor:
            if "vector" not in parts:
                return summed()
            factors = lengths() if by_input else lengths()[:, None]
            return summed().mul_(factors)

        merged = whole.shape, torch.float32, read, base.sources
        if not isinstance(whole, QuantizedWeight):
            return Weight(*merged)
        b = replace(parts["B"], read=lambda: parts["B"].read().float() * scale)
        dora = lengths if "vector" in parts else None
        return Adapted(*merged, base=whole, a=parts["A"], b=b, lengths=dora, by_input=by_input)

    def _setting(self, patterns: str, module: str, default: str) -> Any:
        for pattern, value in (self._config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return self._config[default]

    def _check_config(self) -> None:
        config = self._config
        if not config:
            raise SourceError(f"{self.folder} is not a PEFT adapter: it has no {ADAPTER_CONFIG}.")
        if (kind := config.get("peft_type")) != "LORA":
            advice = "" if kind and "TUNING" in str(kind) else f" {_MERGE_FIRST}"
            raise SourceError(f"The adapter {self.folder} is of kind {kind}, not a LoRA.{advice}")
        if config.get("alora_invocation_tokens"):
            raise SourceError(
                f"The adapter {self.folder} is an activated LoRA, which applies to some tokens "
                "only. No merged model computes that."
            )
        if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            raise self._refusal(f"its init_lora_weights, {start}, changed the base's weights")
        for key in (key for key, value in config.items() if value and not _KNOWN.fullmatch(key)):
            raise self._refusal(f"it sets {key}")
        try:
            for patterns, default in (("rank_pattern", "r"), ("alpha_pattern", "lora_alpha")):
                for pattern, value in {
                    ".": config[default],
                    **(config.get(patterns) or {}),
                }.items():
                    re.compile(pattern)
                    if not value > 0:
                        raise ValueError
        except (KeyError, TypeError, ValueError, re.error):
            raise SourceError(
                f"In {self.folder / ADAPTER_CONFIG}, r and lora_alpha must be positive numbers, "
                "and rank_pattern and alpha_pattern must give such numbers by pattern."
            ) from None

    def _refusal(self, cause: str) -> SourceError:
        return SourceError(f"The adapter {self.folder} cannot be merged: {cause}. {_MERGE_FIRST}")


def _weights_file(folder: Path, trust_remote_code: bool) -> Path:
    safe, pickled = (folder / f"adapter_model.{suffix}" for suffix in ("safetensors", "bin"))
    if safe.is_file():
        return safe
    if not pickled.is_file():
        raise SourceError(f"{folder} has an {ADAPTER_CONFIG} but no {safe.name}.")
    if not trust_remote_code:
        raise SourceError(
            f"{pickled} is pickled, which can run code. If you trust it, pass --trust-remote-code."
        )
    return pickled
