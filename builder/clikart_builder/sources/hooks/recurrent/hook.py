"""Traces every recurrent layer as if it had no past, then gives each node a state of its own."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import torch
from transformers import cache_utils

from clikart_builder.graph.edit import FLOAT
from clikart_builder.graph.recurrent import CONVOLUTION, PAST, is_recurrent
from clikart_builder.model_files import SourceError
from clikart_builder.sources.hooks.base import BATCH, Hook, LayerState, StateTensor
from clikart_builder.sources.hooks.keys import keys_and_values
from clikart_builder.sources.hooks.recurrent import modules
from clikart_builder.sources.hooks.recurrent.functions import STAND_INS, equals
from clikart_builder.sources.hooks.recurrent.nodes import STATE_SHAPE


class _Forgetful(cache_utils.LinearAttentionLayer):
    """A layer of transformers' cache that never has a previous state."""

    seen: Any = 0
    convolutions = 0

    def update_conv_state(self, conv_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        self.convolutions += 1
        return conv_states

    def update_recurrent_state(self, recurrent_states: Any, *_: Any, **__: Any) -> Any:
        if recurrent_states is not None and recurrent_states.shape[0] == BATCH:
            raise _unknown("a recurrence")  # No stand-in gives a state for each sequence.
        return recurrent_states

    def get_seq_length(self) -> Any:
        return self.seen


class _ForgetfulWithKeys(_Forgetful, cache_utils.LinearAttentionAndFullAttentionLayer):
    get_seq_length = cache_utils.DynamicLayer.get_seq_length


class Recurrent(Hook):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._layers = 0
        self._lightning = {m.layer_idx for m in model.modules() if modules.is_lightning(m)}
        self._griffin = any(map(modules.is_griffin, model.modules()))
        self._cache: list[Any] = []

    def first_cache(self) -> Any:
        return cache_utils.DynamicCache(config=self.model.config) if self._griffin else None

    def forward_of(self, name: str, module: Any) -> Callable[..., Any] | None:
        if modules.is_lightning(module):
            return modules.lightning(module)
        if modules.is_griffin(module):
            return modules.griffin(module)
        return modules.windowed(module) if self._layers and modules.is_windowed(module) else None

    def state_of(self, index: int, layer: Any) -> LayerState | None:
        if index in self._lightning or (self._griffin and getattr(layer, "keys", None) is None):
            return LayerState((), _Forgetful, lambda _: ())
        if not isinstance(layer, cache_utils.LinearAttentionLayer):
            return None
        self._layers += 1
        if getattr(layer, "keys", None) is None:
            return LayerState((), lambda: _Forgetful(layer.number_of_states), lambda _: ())
        plain = keys_and_values(index, layer)

        def to_layer(*past: torch.Tensor) -> Any:
            made = _ForgetfulWithKeys(layer.number_of_states)
            made.__dict__.update(vars(plain.to_layer(*past)))
            return made

        return LayerState(plain.tensors, to_layer, plain.from_layer)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._layers or self._lightning or self._griffin:
                files = {sys.modules[type(module).__module__] for module in self.model.modules()}
                for file in files:
                    for name, function in _stand_ins(file).items():
                        stack.enter_context(patch.object(file, name, function))
                stack.enter_context(patch.object(torch, "tensor_split", _split))
                stack.enter_context(
                    self.model.register_forward_pre_hook(self._begin, with_kwargs=True)
                )
            yield

    def finish(self, model: ir.Model) -> None:
        self.states = []
        kept = sum(getattr(layer, "convolutions", 0) for layer in self._cache)
        if kept > sum(node.op_type == CONVOLUTION for node in model.graph):
            raise _unknown("their latest inputs in a way")
        for index, node in enumerate(filter(is_recurrent, model.graph)):
            sizes = list(node.attributes.pop(STATE_SHAPE).as_ints())
            kind = "conv" if node.op_type == CONVOLUTION else "recurrent"
            names = f"past.{index}.{kind}", f"present.{index}.{kind}"
            self.states.append(StateTensor(*names, torch.zeros(BATCH, *sizes)))
            past = ir.val(names[0], FLOAT, ["batch", *sizes])
            node.resize_inputs(max(len(node.inputs), PAST + 1))
            node.replace_input_with(PAST, past)
            node.resize_outputs(2)
            present = node.outputs[1]
            present.name, present.dtype, present.shape = names[1], FLOAT, past.shape
            model.graph.inputs.append(past)
            model.graph.outputs.append(present)

    def _begin(self, model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Masks start at the length that the first layer has seen, whatever its kind."""
        if (given := kwargs.get("past_key_values")) is None:  # Another hook is trying the model.
            return args, kwargs
        self._cache = given.layers
        with_keys = [layer for layer in given.layers if getattr(layer, "keys", None) is not None]
        if not with_keys:
            mask = kwargs["attention_mask"][:, -kwargs["input_ids"].shape[1] :]
            kwargs |= {"past_key_values": None, "use_cache": False, "attention_mask": mask}
            return args, kwargs
        for layer in given.layers:
            if isinstance(layer, _Forgetful):
                layer.seen = with_keys[0].get_seq_length()
        if (own := modules.own_cache(model)) is not None:
            own.layers = given.layers
            kwargs["past_key_values"] = own
        return args, kwargs


def _unknown(what: str) -> SourceError:
    return SourceError(
        f"The model's layers keep {what} that is not supported. Short convolutions, gated delta "
        "nets, Mamba 1 and 2, RG-LRU and lightning attention are."
    )


def _split(x: Any, at: Any, dim: int = 0, *, split: Any = torch.tensor_split) -> Any:
    """Layers split off the tokens whose states they record, which are none. The tracer has no
    right form for a split at a traced size."""
    if isinstance(at, list) and len(at) == 1 and at[0] == x.shape[dim]:
        return x, x.narrow(dim, 0, 0)
    return split(x, at, dim)


@cache
def _stand_ins(file: Any) -> dict[str, Any]:
    """For the functions of one of the model's files, by their names."""
    found, unequal = {}, {}
    for name, function in vars(file).items():
        if getattr(function, "__module__", None) != file.__name__:
            continue
        # Without its decorators, which may send it to a library that needs a GPU.
        if isinstance(function, torch.nn.Module):
            function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
        if not inspect.isfunction(function := inspect.unwrap(function)):
            continue
        parameters = tuple(inspect.signature(function).parameters)
        for stand_in in STAND_INS:
            if parameters[: len(stand_in.parameters)] == stand_in.parameters:
                if equals(function, stand_in):
                    found[name] = stand_in.function
                else:  # It may be the same layer's function for single tokens.
                    unequal[stand_in.function] = name
    for function in unequal.keys() - found.values():
        raise SourceError(
            f"The model's recurrent layers use {file.__name__}.{unequal[function]}, which does not "
            "compute what the library function of the same signature does."
        )
    return found
