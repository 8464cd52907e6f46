"""The modules and states that get their own form in an export. See `base.Hook`."""

from clikart_builder.sources.hooks.base import Hook
from clikart_builder.sources.hooks.experts.hook import Experts
from clikart_builder.sources.hooks.keys import KeysAndValues

HOOKS: list[type[Hook]] = [
    KeysAndValues,
    Experts,
]
"""The first that claims a module, or a layer of the cache, has it."""
