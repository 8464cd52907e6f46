"""Finds each parameter of a transformers model among a checkpoint's weights, reading none."""

from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from clikart_builder.sources.weights import Weight, Weights


class Naming:
    """transformers' own rules for renaming and converting a checkpoint's tensors on load."""

    def __init__(self, model: Any) -> None:
        self.wanted, self._prefix = model.state_dict(keep_vars=True), model.base_model_prefix
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self.converter_of = {p: rule for rule in self._converters for p in rule.source_patterns}

    def target(self, key: str) -> tuple[str | None, str | None]:
        """The parameter that a tensor goes into, and the pattern that converts it on the way."""
        name, pattern = loading.rename_source_key(
            key, self._renamings, self._converters, self._prefix, self.wanted
        )
        if name in self.wanted:
            return name, pattern
        return key if key in self.wanted else None, None

    def renamed(self, key: str) -> str | None:
        """The parameter that a tensor becomes as it is."""
        name, pattern = self.target(key)
        return None if pattern else name


def by_parameter(model: Any, stored: Weights) -> Weights:
    """`stored` under the names of `model`.

    Parameters that are tied get one and the same weight. Those not found are left out.
    """
    naming, found = Naming(model), Weights()
    parts: dict[str, dict[str, list[Weight]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = naming.target(key)
        if name and pattern:
            parts[name][pattern].append(stored[key])
        elif name:
            found.setdefault(name, stored[key])
    for name, given in parts.items():
        found |= _converted(model, name, naming.converter_of[next(iter(given))], dict(given))
    return _tied({name: found[name] for name in found if name in naming.wanted}, naming.wanted)


def _converted(model: Any, first: str, rule: Any, parts: dict[str, list[Weight]]) -> Weights:
    def convert(read: Callable[[Weight], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = deepcopy(rule)
        for pattern, weights in parts.items():
            for weight in weights:
                converter.add_tensor(first, weight.sources[0], pattern, partial(read, weight))
        made = converter.convert(first, model=model, config=model.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in made.items()}

    def read(name: str) -> torch.Tensor:
        return convert(lambda weight: weight.read())[name]

    sources = tuple(name for group in parts.values() for part in group for name in part.sources)
    outlines = convert(lambda w: torch.empty(w.shape, dtype=w.dtype, device="meta"))
    return {
        name: Weight(tuple(outline.shape), outline.dtype, partial(read, name), sources, parts=parts)
        for name, outline in outlines.items()
    }


def _tied(found: Weights, wanted: dict[str, torch.Tensor]) -> Weights:
    """As in transformers, a tied parameter that is stored with other values keeps them."""
    groups = defaultdict(list)
    for name, parameter in wanted.items():
        groups[id(parameter)].append(name)
    for names in groups.values():
        first = next((found[name] for name in names if name in found), None)
        for name in names if first else ():
            assert first is not None
            own = found.get(name, first)
            if own is first or torch.equal(own.read(), first.read()):
                found[name] = first
    return found
