"""The index tensors that a plugin takes after its op's inputs, and their names in an engine."""

from collections.abc import Sequence
from typing import NamedTuple

from clikart_plugins.ops.base import Op, states_of
from clikart_plugins.state import STATE_COLUMNS, CacheLayout, group_layers

SEQUENCES = "sequences"
SEQUENCES_AND_ONE = "sequences+1"
BLOCKS = "blocks"
ENCODER_BLOCKS = "encoder_blocks"
"""The width of cross-attention's block table."""

# By layout, the `IndexBuffers` fields in the plugin's input order, with their dimensions.
_LENGTHS = {"cu_seqlens_q": (SEQUENCES_AND_ONE,), "cu_seqlens_k": (SEQUENCES,)}
INDEX_FIELDS: dict[str, dict[str, tuple[str | int, ...]]] = {
    "paged": {**_LENGTHS, "kvcache_start": (SEQUENCES, BLOCKS)},
    "continuous": {**_LENGTHS, "kvcache_start": (SEQUENCES,), "slot_ids": (SEQUENCES,)},
    "recurrent": {**_LENGTHS, "kvcache_start": (SEQUENCES, STATE_COLUMNS)},
}


class IndexInput(NamedTuple):
    """An int32 input of an engine, which binds `field` of the cache's layer `layer`."""

    name: str
    dims: tuple[str | int, ...]
    layer: int
    field: str


def index_inputs(ops: Sequence[Op], layout: CacheLayout) -> dict[int, list[IndexInput]]:
    """The index inputs of each op that has a state, by the op's index.

    The layers of a row group share their inputs. Those of group 0 are named as the fields are, and
    those of later groups end in the group's number. All groups share `cu_seqlens_q`.
    """
    states = states_of(ops, layout)
    inputs: dict[int, list[IndexInput]] = {}
    for layer, group in enumerate(group_layers([state.spec for state in states])):
        spec = states[layer].spec
        fields = INDEX_FIELDS[spec.layout]
        if spec.layout == "paged" and spec.encoder_len:
            fields = fields | {"kvcache_start": (SEQUENCES, ENCODER_BLOCKS)}
        own = [
            IndexInput(f"{f}.{group}" if group and f != "cu_seqlens_q" else f, dims, layer, f)
            for f, dims in fields.items()
        ]
        inputs |= dict.fromkeys(states[layer].readers, own)
    return inputs


def engine_inputs(ops: Sequence[Op], layout: CacheLayout) -> dict[str, IndexInput]:
    """Every index input of an engine once, by name."""
    return {tensor.name: tensor for own in index_inputs(ops, layout).values() for tensor in own}
