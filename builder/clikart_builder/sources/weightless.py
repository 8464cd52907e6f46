"""A transformers model that holds no large weight, and still runs with the checkpoint's."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from clikart_builder import meter
from clikart_builder.graph.weights import BLOCK
from clikart_builder.sources.weights import Weight, Weights

_SMALL = 1 << 16
"""Weights of up to so many values are held. A model's code may branch on those."""
_OUTLINE = {"shape", "dtype", "device", "ndim", "size", "dim", "numel", "requires_grad", "is_cuda"}


@contextmanager
def empty_parameters() -> Iterator[None]:
    """Modules made here get parameters without storage, and real buffers."""

    def emptied(module: Any, name: str, parameter: torch.Tensor) -> Any:
        return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), False)

    with torch.nn.modules.module.register_module_parameter_registration_hook(emptied):
        yield


def is_held(parameter: torch.Tensor) -> bool:
    return parameter.numel() <= _SMALL


def computed_weights(model: Any, stored: Weights) -> Weights:
    """The parameters that `model` never saves, since it computes them, as a table of sines."""

    def compute(name: str) -> torch.Tensor:
        owner, _, attribute = name.rpartition(".")
        module = deepcopy(model.get_submodule(owner)).to_empty(device="cpu")
        model._init_weights(module)
        return getattr(module, attribute).detach()

    found, parameters = {}, dict(model.named_parameters())
    for name in set(model._keys_to_ignore_on_save or ()) & parameters.keys() - stored.keys():
        if torch.equal(value := compute(name), compute(name)):  # and so is not drawn at random
            found[name] = Weight(tuple(value.shape), value.dtype, value.clone, ())
    return found


def fill(model: Any, weights: Weights) -> None:
    """Gives `model` its small weights. Large ones become zeros in pages that are never touched."""
    wanted = model.state_dict(keep_vars=True)
    zeros = torch.from_numpy(np.zeros(max(t.nbytes for t in wanted.values()), np.uint8))
    made: dict[object, torch.Tensor] = {}
    for name, old in wanted.items():
        weight = weights.get(name)
        if weight is None and not old.is_meta:
            continue
        if (key := weight or name) not in made:
            if weight is not None and is_held(old):
                value = weight.read().to(old.dtype, copy=True)
            else:
                value = zeros[: old.nbytes].view(old.dtype).view(old.shape)
            made[key] = torch.nn.Parameter(value, False) if old.is_meta else value
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, made[key])


class RealWeights(torch.overrides.TorchFunctionMode):
    """While it is entered, an operation on a large weight of `model` gets the real one."""

    def __init__(self, model: Any, weights: Weights) -> None:
        super().__init__()
        tensors = model.state_dict(keep_vars=True)
        self._weights = {
            id(tensors[name]): weight
            for name, weight in weights.items()
            if math.prod(weight.shape) > _SMALL
        }
        self._owners = {weight: name.rpartition(".")[0] for name, weight in weights.items()}
        self._held: dict[Weight, torch.Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            name = func.__self__.__name__  # type: ignore[attr-defined]
        if name in _OUTLINE:
            return func(*args, **kwargs)
        # These three need no wide copy of the whole weight.
        if name == "__getitem__" and (weight := self._weights.get(id(args[0]))):
            return self._read(weight)[args[1]].to(args[0].dtype)
        if len(args) > 1 and (weight := self._weights.get(id(args[1]))):
            if func is functional.embedding:
                return self._read(weight)[args[0]].to(args[1].dtype)
            if func is functional.linear:
                bias = args[2] if len(args) > 2 else kwargs.get("bias")
                product = _linear(args[0], self._read(weight))
                return product if bias is None else product + self._real(bias)
        args, kwargs = tree_map_only(torch.Tensor, self._real, (args, kwargs))
        return func(*args, **kwargs)

    def _real(self, tensor: torch.Tensor) -> torch.Tensor:
        weight = self._weights.get(id(tensor))
        return tensor if weight is None else self._read(weight).to(tensor.dtype)

    def _read(self, weight: Weight) -> torch.Tensor:
        """One module's weights are kept, since a loop over experts takes turns at them."""
        if weight not in self._held:
            if any(self._owners[other] != self._owners[weight] for other in self._held):
                self._held.clear()
            self._held[weight] = weight.read()
            meter.read(math.prod(weight.shape))
        return self._held[weight]


def _linear(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """All blocks go through one buffer: an allocation for each would fragment the heap."""
    blocks, rows = matrix.split(max(1, BLOCK // matrix.shape[1])), x.reshape(-1, x.shape[-1])
    wide, product = x.new_empty(blocks[0].shape), x.new_empty(len(matrix), len(rows))
    for block, part in zip(blocks, product.split(len(wide)), strict=True):
        own = block if block.dtype == x.dtype else wide[: len(block)].copy_(block)
        torch.mm(own, rows.T, out=part)
    return product.T.contiguous().reshape(*x.shape[:-1], len(matrix))
