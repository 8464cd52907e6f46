"""Gives a module of experts the first form that equals it on random weights and input."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import torch
from torch.utils._pytree import tree_leaves

from clikart_builder.sources.hooks.base import Hook
from clikart_builder.sources.hooks.experts.forms import FORMS
from clikart_builder.sources.hooks.experts.grouped import write_out


class Experts(Hook):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._proved: dict[tuple[Any, ...], bool] = {}

    def forward_of(self, name: str, module: Any) -> Callable[..., Any] | None:
        for form in FORMS:
            for index, (forward, arguments) in enumerate(form(module)):
                # Layers repeat. The whole export is compared with the model too.
                key = form, index, type(module), *(p.shape for p in module.parameters())
                if key not in self._proved:
                    self._proved[key] = _equal(module, forward, arguments)
                if self._proved[key]:
                    return forward
        return None

    def finish(self, model: ir.Model) -> None:
        write_out(model)


def _equal(module: Any, forward: Callable[..., Any], arguments: tuple[Any, ...]) -> bool:
    generator = torch.Generator().manual_seed(0)
    weights = {name: _random(p.shape, generator) for name, p in module.named_parameters()}

    def run() -> list[torch.Tensor]:
        results = torch.func.functional_call(module, weights, arguments)
        return [each for each in tree_leaves(results) if isinstance(each, torch.Tensor)]

    try:
        expected = run()
        with patch.object(module, "forward", forward):
            got = run()
    except Exception:  # a wrong guess, and a model's code may raise anything
        return False
    return len(got) == len(expected) and all(
        ours.shape == theirs.shape and (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()
        for ours, theirs in zip(got, expected, strict=True)
    )


def _random(shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    """It takes next to no memory: its rows are overlapping runs of one short series."""
    strides = [101, 7, 1][-len(shape) :] if shape else []
    size = 1 + sum(length * stride for length, stride in zip(shape, strides, strict=True))
    series = torch.randn(size, generator=generator) * max(shape, default=1) ** -0.5
    return series.as_strided(shape, strides)
