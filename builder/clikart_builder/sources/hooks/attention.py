"""Attention modules whose own code is no form that the rewrite can read."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import torch

from clikart_builder.model_files import SourceError
from clikart_builder.sources.hooks.base import Hook, LayerState
from clikart_builder.sources.hooks.keys import keys_and_values
from clikart_builder.sources.hooks.sparse import DenseMask, is_indexed

_ATTEND = "eager_attention_forward"
"""What an attention module of transformers calls, by this name in its own file."""


class LatentAndSparse(Hook):
    """Latent attention is traced on the latent itself, and sparse attention as dense.

    The export is then compared with the unchanged model.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.sparse = {m.layer_idx: m for m in model.modules() if _attends(m) and is_indexed(m)}
        self.dense = DenseMask(model, self.sparse.values()) if self.sparse else None

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.dense:
                stack.enter_context(self.dense.tracing())
            yield

    def forward_of(self, name: str, module: Any) -> Callable[..., Any] | None:
        if not _attends(module):
            return None
        latent, sparse = hasattr(module, "expand_kv"), module in self.sparse.values()
        if not (latent or sparse):
            return None
        file, forward = sys.modules[type(module).__module__], module.forward

        def changed(*args: Any, **kwargs: Any) -> Any:
            attend = getattr(file, _ATTEND)
            with ExitStack() as stack:
                if latent:
                    stack.enter_context(patch.object(module, "expand_kv", lambda *cached: cached))
                    attend = partial(_absorbed, attend)
                if self.dense and sparse:
                    attend = partial(self.dense.attend, attend)
                stack.enter_context(patch.object(file, _ATTEND, attend))
                return forward(*args, **kwargs)

        return changed

    def state_of(self, index: int, layer: Any) -> LayerState | None:
        """The indexer's own keys are left out."""
        if index in self.sparse:
            return keys_and_values(index, layer)
        if hasattr(layer, "compressed_states"):
            raise SourceError(
                f"Layer {index} of {type(self.model).__name__} attends to compressed summaries of "
                "earlier tokens beside the tokens themselves. No layout holds such a cache."
            )
        return None

    def finish(self, model: ir.Model) -> None:
        if self.dense:
            self.dense.name_table(model)


def _attends(module: Any) -> bool:
    file = sys.modules.get(type(module).__module__)
    return hasattr(module, "scaling") and hasattr(module, "layer_idx") and hasattr(file, _ATTEND)


def _absorbed(
    attend: Callable[..., Any],
    module: Any,
    query: torch.Tensor,
    latent: torch.Tensor,
    rotary: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """q . (W c) is (q W) . c, so the expansion moves onto the query, and likewise the output.

    `query` is `[B, H, T, plain + rotary]`, `latent` `[B, 1, S, rank]` and `rotary` `[B, 1, S, r]`.
    """
    heads, rank = int(query.shape[1]), int(latent.shape[-1])
    plain = int(query.shape[-1]) - int(rotary.shape[-1])
    expansion = module.kv_b_proj.weight.view(heads, -1, rank)
    query = torch.cat([query[..., :plain] @ expansion[:, :plain], query[..., plain:]], dim=-1)
    mixed, _ = attend(module, query, torch.cat([latent, rotary], dim=-1), latent, *args, **kwargs)
    return (mixed.transpose(1, 2) @ expansion[:, plain:].transpose(1, 2)).transpose(1, 2), None
