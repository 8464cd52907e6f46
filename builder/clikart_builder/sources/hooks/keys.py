"""The keys and values of an attention layer."""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from clikart_builder.sources.hooks.base import BATCH, PAST, Hook, LayerState, StateTensor


class KeysAndValues(Hook):
    """Tensors `[batch, kv_heads, past, head_dim]`.

    Sliding layers keep their whole past too, so their window shows in the mask alone.
    """

    def state_of(self, index: int, layer: Any) -> LayerState | None:
        if type(layer).__name__ == "DummyLayer":  # It reads another layer's keys, or has none.
            return LayerState((), type(layer), lambda layer: ())
        plain = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
        return keys_and_values(index, layer) if plain and layer.keys is not None else None


def keys_and_values(index: int, layer: Any) -> LayerState:
    tensors = [
        StateTensor(
            f"past_key_values.{index}.{part}",
            f"present.{index}.{part}",
            torch.zeros(BATCH, held.shape[1], PAST, held.shape[3]),
            {0: "batch", 2: "past"},
        )
        for part, held in (("key", layer.keys), ("value", layer.values))
    ]
    return LayerState(tensors, layer_of, lambda layer: (layer.keys, layer.values))


def layer_of(keys: torch.Tensor, values: torch.Tensor) -> Any:
    layer = DynamicLayer()
    layer.update(keys, values)
    # `update` joins them to an empty tensor, which would put a Concat in the graph.
    layer.keys, layer.values = keys, values
    return layer
