"""A causal language model as a function of plain tensors, which is what gets traced."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any
from unittest.mock import patch

import torch
from transformers.cache_utils import DynamicCache

from clikart_builder.model_files import SourceError
from clikart_builder.sources.hooks import HOOKS
from clikart_builder.sources.hooks.base import BATCH, NEW, PAST, LayerState
from clikart_builder.sources.inner_tensors import run_with_inner

Shape = list[int | str]


class Traceable(torch.nn.Module):
    """`forward` takes the values of `example`, and returns the outputs in order."""

    example: dict[str, torch.Tensor]
    input_axes: dict[str, dict[int, str]]
    output_shapes: dict[str, Shape]
    inner_shapes: dict[str, Shape]
    """Of further tensors that `forward` returns last, only so that they get their names."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.inner_shapes = model, {}
        self.hooks = [hook(model) for hook in HOOKS]

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """The model as it is traced. Afterwards it is transformers' own again."""
        with ExitStack() as stack:
            for hook in self.hooks:
                stack.enter_context(hook.tracing())
            # The default loops over the experts that were chosen, which no graph can follow.
            self.model.set_experts_implementation("batched_mm")
            stack.callback(self.model.set_experts_implementation, "eager")
            for name, module in self.model.named_modules():
                forwards = (hook.forward_of(name, module) for hook in self.hooks)
                if forward := next(filter(None, forwards), None):
                    stack.enter_context(patch.object(module, "forward", forward))
            yield


class CachedDecoder(Traceable):
    """Its cache comes in and goes out as the tensors that the hooks name."""

    def __init__(self, model: Any, name: str) -> None:
        super().__init__(model)
        ids = torch.zeros(BATCH, PAST, dtype=torch.int64)
        caches = (hook.first_cache() for hook in self.hooks)
        given = next(({"past_key_values": c} for c in caches if c is not None), {})
        output, inner = run_with_inner(model, input_ids=ids, use_cache=True, **given)
        self.inner_shapes = {
            name: shape_of(tensor, {0: "batch", 1: "new"})
            for name, tensor in inner.items()
            if tensor.shape[:2] == ids.shape
        }
        cache = output.get("past_key_values") or output.get("cache_params")
        cache = given.get("past_key_values", cache)
        claims = [self._claim(*entry) for entry in enumerate(getattr(cache, "layers", ()))]
        if not claims or None in claims:
            if claims:
                kept = f"a {type(cache.layers[claims.index(None)]).__name__} in its cache"
            else:
                own = [key for key in output if key != "logits"]
                kept = f"a state of its own, as `{own[0]}`," if own else "nothing"
            raise SourceError(
                f"{name} keeps {kept} between steps. A build needs keys and values, or the state "
                "of a convolution, linear attention or Mamba layer in transformers' cache."
            )
        self.layers = [state for state in claims if state]
        self.states = [tensor for layer in self.layers for tensor in layer.tensors]
        self.example = {
            "input_ids": torch.zeros(BATCH, NEW, dtype=torch.int64),
            "attention_mask": torch.ones(BATCH, PAST + NEW, dtype=torch.int64),
            "position_ids": torch.arange(PAST, PAST + NEW).repeat(BATCH, 1),
            **{state.name: state.example for state in self.states},
        }
        self.input_axes = {
            "input_ids": {0: "batch", 1: "new"},
            "attention_mask": {0: "batch", 1: "total"},
            "position_ids": {0: "batch", 1: "new"},
            **{state.name: state.axes for state in self.states},
        }
        self.output_shapes = {"logits": ["batch", "new", output.logits.shape[-1]]}
        for state in self.states:
            shape = shape_of(state.example, state.axes)
            self.output_shapes[state.present] = ["total" if s == "past" else s for s in shape]

    def _claim(self, index: int, layer: Any) -> LayerState | None:
        return next(filter(None, (hook.state_of(index, layer) for hook in self.hooks)), None)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ids, mask, positions, *rest = inputs
        cache, past = DynamicCache(), iter(rest)
        cache.layers = [s.to_layer(*islice(past, len(s.tensors))) for s in self.layers]
        output, inner = run_with_inner(
            self.model,
            input_ids=ids,
            attention_mask=mask,
            position_ids=positions,
            past_key_values=cache,
            use_cache=True,
        )
        pairs = zip(self.layers, cache.layers, strict=True)
        states = (t for state, layer in pairs for t in state.from_layer(layer))
        return output.logits, *states, *(inner[name] for name in self.inner_shapes)


def shape_of(example: torch.Tensor, axes: dict[int, str]) -> Shape:
    return [axes.get(axis, size) for axis, size in enumerate(example.shape)]
