"""The KV cache: its memory, its bookkeeping and the indices of each step."""

from clikart_plugins.errors import CacheError, CacheFullError
from clikart_plugins.indices import StepIndices
from clikart_plugins.state import LayerSpec, RecurrentSpec
from clikart_trt.cache.base import Cache
from clikart_trt.cache.host.stats import CacheStats, GroupStats
from clikart_trt.cache.kv_cache import KVCache
from clikart_trt.cache.snapshot import LayerSnapshot, Snapshot, StateSnapshot

__all__ = [
    "Cache",
    "CacheError",
    "CacheFullError",
    "CacheStats",
    "GroupStats",
    "KVCache",
    "LayerSnapshot",
    "LayerSpec",
    "RecurrentSpec",
    "Snapshot",
    "StateSnapshot",
    "StepIndices",
]
