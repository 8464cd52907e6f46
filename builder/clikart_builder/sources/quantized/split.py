"""Joins the weights that a quantizer has split into linear layers, where transformers cannot."""

import math
import re
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from clikart_builder.sources.parameters import Naming
from clikart_builder.sources.quantized.converted import joined
from clikart_builder.sources.weights import Weight, Weights

_LINEAR = re.compile(r"(.+?)(?:(?<=\.experts)\.(\d+))?\.(gate|up|down)_proj\.(weight|bias)")
# gpt-oss alternates its gate and up rows. llm-compressor sorts them out, and GPTQModel only halves.
_SORTS_ROWS = {"compressed-tensors": True, "gptq": False, "awq": False}


def join_split(model: Any, stored: Weights, method: str | None) -> Weights:
    """Such as the experts of Llama 4, gpt-oss and Mixtral, or Phi-3's `gate_up_proj`."""
    naming, stored = Naming(model), dict(stored)
    wholes: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)
    for key in stored:
        if (found := _LINEAR.fullmatch(key)) and not naming.target(key)[0]:
            owner, index, role, kind = found.groups()
            end = f".{kind}" if index is None else "_bias" * (kind == "bias")
            name = f"{owner}.{'down' if role == 'down' else 'gate_up'}_proj{end}"
            wholes[name][int(index or 0), role] = key
    for name, keys in wholes.items():
        if name in stored or (parameter := naming.renamed(name)) is None:
            continue
        module = model.get_submodule(parameter.rpartition(".")[0])
        experts = () if isinstance(module, torch.nn.Linear) else naming.wanted[parameter].shape[:1]
        roles = ("down",) if (0, "down") in keys else ("gate", "up")
        wanted = [(index, role) for index in range(math.prod(experts)) for role in roles]
        pairs = not getattr(module, "is_concatenated", True) and _SORTS_ROWS.get(method or "")
        shapes = {stored[key].shape for key in keys.values()}
        if sorted(keys) == wanted and len(shapes) == 1 and pairs is not None:
            rows = np.arange(len(keys) * shapes.pop()[0]).reshape(*experts, len(roles), -1)
            rows = (rows.mT if pairs else rows).reshape(*experts, -1)
            parts = [stored.pop(keys[each]) for each in wanted]
            stored[name] = _whole(parts, rows, len(parts[0].shape) == 2 and inputs_first(module))
    return stored


def inputs_first(experts: Any) -> bool:
    """Experts outside transformers' interface, such as Llama 4's, show it by their shapes."""
    if hasattr(experts, "is_transposed") or not hasattr(experts, "gate_up_proj"):
        return getattr(experts, "is_transposed", False)
    return experts.gate_up_proj.shape[2] == 2 * experts.down_proj.shape[1]


def _whole(parts: list[Weight], rows: np.ndarray, transposed: bool) -> Weight:
    def read() -> torch.Tensor:
        stack = torch.cat([part.read() for part in parts])[rows]
        return stack.mT if transposed else stack

    width = parts[0].shape[1:]
    shape = (len(rows), *width, rows.shape[1]) if transposed else (*rows.shape, *width)
    sources = tuple(name for part in parts for name in part.sources)
    return joined(Weight(shape, parts[0].dtype, read, sources), parts, rows, transposed)
