"""The pages of each row group."""

from collections.abc import Sequence
from dataclasses import dataclass

from clikart_plugins.errors import CacheError
from clikart_plugins.state import RecurrentSpec, Spec, group_layers, state_bytes


@dataclass(frozen=True)
class RowGroup:
    """Layers with one spec. A page holds `page_tokens` tokens of one sequence for all of them.

    A paged group's page is a block. A continuous group's is a slot: a page as long as the longest
    sequence, so that sharing, copying and reuse work alike in both layouts. The recurrent group's
    page is a slot too, with each of its layers' states end to end.
    """

    spec: Spec
    layers: tuple[int, ...]
    page_tokens: int
    page_bytes: int

    @property
    def paged(self) -> bool:
        return self.spec.layout == "paged"

    @property
    def recurrent(self) -> bool:
        return isinstance(self.spec, RecurrentSpec)

    def pages_for(self, length: int) -> int:
        """Cross-attention may take its longest encoder's at any length."""
        return -(-(self.spec.encoder_len or length) // self.page_tokens)


def row_groups(
    layers: Sequence[Spec], block_size: int, max_seq_len: int, itemsize: int
) -> list[RowGroup]:
    if not layers or not all(isinstance(spec, Spec) for spec in layers):
        raise CacheError("A cache takes a list with one LayerSpec for each layer.")
    cross = [bool(spec.encoder_len) for spec in layers]
    if cross != sorted(cross) or cross[0] or any(s.encoder_len and s.window for s in layers):
        raise CacheError("Cross-attention layers come after all others, and have no window.")
    group_of_layer, groups = group_layers(layers), []
    for group in range(max(group_of_layer) + 1):
        members = tuple(layer for layer, own in enumerate(group_of_layer) if own == group)
        spec = layers[members[0]]
        tokens = block_size if spec.layout == "paged" else spec.encoder_len or max_seq_len
        size = len(members) * spec.values_per_token * tokens * itemsize
        if isinstance(spec, RecurrentSpec):
            size = state_bytes(layers)
        groups.append(RowGroup(spec, members, int(tokens), int(size)))
    return groups
