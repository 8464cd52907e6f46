"""The modules and states that get their own form in an export. See `base.Hook`."""

from clikart_builder.sources.hooks.attention import LatentAndSparse
from clikart_builder.sources.hooks.base import Hook
from clikart_builder.sources.hooks.experts.hook import Experts
from clikart_builder.sources.hooks.keys import KeysAndValues
from clikart_builder.sources.hooks.operators import PlainOperators
from clikart_builder.sources.hooks.recurrent.hook import Recurrent

HOOKS: list[type[Hook]] = [
    LatentAndSparse,
    Recurrent,
    KeysAndValues,
    Experts,
    PlainOperators,
]
"""The first that claims a module, or a layer of the cache, has it."""
