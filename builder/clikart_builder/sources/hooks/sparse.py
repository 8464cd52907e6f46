"""Sparse attention, as far as it equals dense: until its indexer first leaves out a key."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx_ir as ir
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from clikart_builder.decoder.load import DENSE_POSITIONS

_RECORDED = 11
"""Tokens in the run that shows how an indexer is called. A model is unlikely to have this size."""
_LENGTHS = [2**power + 64 for power in range(6, 14)]
"""Each a little above a usual number of keys to keep."""


def is_indexed(attention: Any) -> bool:
    kinds = getattr(getattr(attention, "config", None), "layer_types", None)
    return hasattr(attention, "indexer") and (
        kinds is None or kinds[attention.layer_idx] == "indexed_attention"
    )


class DenseMask:
    """Puts the causal mask in the place of the indexers' choice."""

    def __init__(self, model: Any, modules: Iterable[Any]) -> None:
        self._model = model
        self._indexers = [module.indexer for module in modules if module.indexer is not None]
        self._padding = torch.empty(0)
        self._calls = self._record()
        distinct = {_settings(indexer): indexer for indexer in self._indexers}
        self.limit = min(_dense_length(one, *self._calls[one][0]) for one in distinct.values())
        """The longest sequence in which every indexer keeps every key."""
        self._positions = torch.arange(self.limit)

    def _record(self) -> dict[Any, tuple[Any, Any]]:
        """Each indexer's arguments and result, for one sequence with no cache."""
        calls = {}

        def record(indexer: Any, args: Any, kwargs: Any, result: Any) -> None:
            calls[indexer] = (args, kwargs), result

        with ExitStack() as stack:
            for indexer in self._indexers:
                stack.enter_context(indexer.register_forward_hook(record, with_kwargs=True))
            self._model(input_ids=torch.arange(_RECORDED)[None], use_cache=False)
        return calls

    @contextmanager
    def tracing(self) -> Iterator[None]:
        def keep_padding(model: Any, args: Any, kwargs: Any) -> None:
            self._padding = kwargs["attention_mask"]

        with ExitStack() as stack:
            stack.enter_context(
                self._model.register_forward_pre_hook(keep_padding, with_kwargs=True)
            )
            for indexer, (_, result) in self._calls.items():
                # Nothing reads the mask that is made of it, so any key will do.
                first = tree_map_only(torch.Tensor, lambda t: t[..., :1, :1] * 0, result)
                stack.enter_context(patch.object(indexer, "forward", _returning(first)))
            yield

    def attend(
        self, attend: Callable[..., Any], module: Any, q: Any, k: Any, v: Any, _: Any, **kwargs: Any
    ) -> Any:
        total = self._padding.shape[1]
        # Through a table, which ends where this stops being true, and so bounds any build.
        queries = self._positions[torch.arange(total - q.shape[2], total)]
        seen = (torch.arange(total) <= queries[:, None]) & (self._padding[:, None, None] != 0)
        return attend(module, q, k, v, torch.where(seen, 0.0, torch.finfo(q.dtype).min), **kwargs)

    def name_table(self, model: ir.Model) -> None:
        for value in list(model.graph.initializers.values()):
            table = value.const_value
            if table is not None and np.array_equal(table.numpy(), np.arange(self.limit)):
                value.name = DENSE_POSITIONS
                return


def _returning(result: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: result


def _settings(indexer: Any) -> tuple:
    numbers = ((name, value) for name, value in vars(indexer).items() if isinstance(value, int))
    return type(indexer), *(entry for entry in numbers if entry[0] != "layer_idx")


def _dense_length(indexer: Any, args: Any, kwargs: Any) -> int:
    """Runs the indexer on ever longer input, until a query does not get all keys up to its own."""
    for length in _LENGTHS:
        longer = tree_map_only(torch.Tensor, partial(_lengthened, length=length), (args, kwargs))
        results = tree_leaves(indexer(*longer[0], **longer[1]))
        *_, chosen = (r for r in results if r is not None and r.dtype in (torch.int32, torch.int64))
        kept = torch.zeros(*chosen.shape[:-1], length + 1, dtype=torch.bool)
        kept.scatter_(-1, chosen.long() + 1, True)  # -1 stands for no key
        causal = torch.ones(length, length, dtype=torch.bool).tril()
        differs = (kept[..., 1:] != causal).any(-1).reshape(-1, length).any(0)
        if differs.any():
            return int(differs.nonzero()[0])
    return length


def _lengthened(tensor: torch.Tensor, length: int) -> torch.Tensor:
    """Counts go on counting, and any other tensor repeats its tokens."""
    if not tensor.is_floating_point() and tensor.shape[-1] - _RECORDED in (0, 1):
        return tensor[..., :1] + torch.arange(tensor.shape[-1] - _RECORDED + length)
    for axis in (axis for axis, size in enumerate(tensor.shape) if size == _RECORDED):
        tensor = tensor.index_select(axis, torch.arange(length) % _RECORDED)
    return tensor
