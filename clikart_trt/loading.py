"""Opens a bundle on a backend: its program first, and then a cache in the memory that is left."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from clikart_plugins.errors import CacheFullError, ClikartError
from clikart_plugins.ops.attention.params import AttentionParams
from clikart_plugins.ops.executors import Executors, MakeExecutor
from clikart_plugins.state import LayerPool
from clikart_trt.backends import host
from clikart_trt.backends.concat import ConcatBackend
from clikart_trt.backends.encoder import load_encoder
from clikart_trt.backends.huge_pages import ask_for_huge_pages, moving_to_huge_pages
from clikart_trt.backends.tensorrt.concat import ConcatEngine
from clikart_trt.backends.tensorrt.packed import PackedEngines
from clikart_trt.bundle import weights as owned
from clikart_trt.cache import Cache, KVCache
from clikart_trt.cache.concat.cache import ConcatCache
from clikart_trt.cache.encoder import EncoderInputs
from clikart_trt.runner import Runner

if TYPE_CHECKING:
    from clikart_trt.backends.base import Backend
    from clikart_trt.bundle import Bundle

CACHE_OPTIONS = ("memory_bytes", "memory_fraction", "num_blocks", "prefix_reuse")
KV_DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "float8_e4m3fn": torch.float8_e4m3fn,
}


def open_bundle(bundle: Bundle, name: str, *settings: Any) -> tuple[Cache, Backend]:
    """`name` is the backend that `choose_backend` gave. The rest is as for `Runtime.load`."""
    large = sum(record.size for record in bundle.manifest.files.values()) > 16 << 20
    moved = large and name == host.CPU and not bundle.in_place
    with moving_to_huge_pages() if moved else nullcontext():
        return _open(bundle, name, *settings)


def _open(
    bundle: Bundle,
    name: str,
    kv_dtype: str | torch.dtype | None,
    cuda_graphs: bool,
    attention: MakeExecutor | None,
    cache_options: dict[str, Any],
) -> tuple[Cache, Backend]:
    if unknown := sorted(cache_options.keys() - set(CACHE_OPTIONS)):
        raise ClikartError(
            f"Runtime.load has no option {unknown[0]!r}. The cache takes "
            f"{', '.join(CACHE_OPTIONS)}; the bundle and the backend decide the rest."
        )
    manifest, limits = bundle.manifest, bundle.manifest.limits
    artifact, device = manifest.artifacts[name], torch.device(host.device_for(name))
    dtype, asked = getattr(torch, artifact.attention_dtype), _kv_dtype(kv_dtype)
    if manifest.layout == "concat":
        if asked or attention or cache_options:
            raise ClikartError(
                "A concat bundle has fixed KV buffers, so it takes no cache options. "
                "Drop them, or build with --layout paged."
            )
        return _open_concat(bundle, name, dtype, device, cuda_graphs)

    encoder = load_encoder(bundle, name, device)
    new_cache = partial(
        KVCache,
        layers=manifest.layers,
        max_sequences=limits.max_sequences,
        max_seq_len=limits.max_seq_len,
        block_size=limits.block_size,
        device=device,
        dtype=asked or dtype,
        kv_amax=manifest.kv_amax,
        fingerprint=manifest.fingerprint,
        encoder_inputs=EncoderInputs(manifest.signature.inputs, manifest.encoder_len, encoder),
    )

    weights = owned.load_weights(bundle, device, None if name == host.CPU else dtype)

    def executors(cache: KVCache) -> Executors:
        return Executors(
            manifest.ops_on(name),
            cache.pools,
            kernels=name != host.CPU,
            dtype=dtype,
            max_tokens=limits.max_tokens,
            replaced={AttentionParams: attention} if attention else {},
            weights=weights,
        )

    if name == host.CPU:
        from clikart_trt.backends.onnxruntime import OnnxRuntimeBackend

        # The host's budget is a share of all its memory, not of what is free.
        held = sum(r.size for f, r in manifest.files.items() if f.startswith((name, owned.FOLDER)))
        held = 0 if bundle.in_place else artifact.loaded_bytes or held
        cache = _with_room_for_an_encoder(new_cache(reserve_bytes=held, **cache_options))
        if manifest.layout == "paged":  # A slot is mostly empty, and would be filled.
            for pool in cache.pools[:1]:  # All are views of one storage.
                ask_for_huge_pages(pool.keys if isinstance(pool, LayerPool) else pool.states)
        return cache, OnnxRuntimeBackend(bundle, executors(cache))

    engines = PackedEngines(bundle, name, device)
    _warm(engines, bundle, new_cache, executors)
    cache = _with_room_for_an_encoder(new_cache(**cache_options))
    return cache, engines.attach(cache, executors(cache), capture=cuda_graphs)


def _with_room_for_an_encoder(cache: KVCache) -> KVCache:
    if cache.encoder_inputs.inputs and (needed := cache.bytes_needed(1)) > cache.capacity_bytes:
        raise CacheFullError(
            f"The cache has {cache.capacity_bytes:,} bytes, and one sequence with its encoder's "
            f"keys needs {needed:,}. Give it more memory.",
            needed,
            cache.capacity_bytes,
        )
    return cache


def _warm(
    engines: PackedEngines,
    bundle: Bundle,
    new_cache: Callable[..., KVCache],
    executors: Callable[[KVCache], Executors],
) -> None:
    """Runs the largest steps over a cache of one block. TensorRT's kernels, the activations and
    the workspaces then hold their memory, and what the device reports as free really is."""
    manifest = bundle.manifest
    slots: dict[str, Any] = {}
    if manifest.layout == "continuous":
        short = [replace(s, encoder_len=1) if s.encoder_len else s for s in manifest.layers]
        slots = {"max_seq_len": 2, "layers": short}
    cache = new_cache(num_blocks=2, **slots)
    backend = engines.attach(cache, executors(cache), capture=False)
    runner = Runner(cache, backend, limits=manifest.limits, signature=manifest.signature)
    runner.warm_up(largest_only=True)


def _open_concat(
    bundle: Bundle, name: str, dtype: torch.dtype, device: torch.device, cuda_graphs: bool
) -> tuple[Cache, Backend]:
    manifest, encoder = bundle.manifest, load_encoder(bundle, name, device)
    if name == host.CPU:
        from clikart_trt.backends.onnxruntime import Session

        session = Session(bundle, manifest.artifacts[name].files[0])
        cache = ConcatCache(manifest, dtype, device, bucketed=False, encoder=encoder)
        backend = ConcatBackend(lambda t, *_: session.bind(t)(), cache, manifest.signature, set())
        return cache, backend
    engine = ConcatEngine(bundle, name, device, cuda_graphs)
    cache = ConcatCache(manifest, dtype, device, bucketed=True, encoder=encoder)
    return cache, ConcatBackend(engine.run, cache, manifest.signature, engine.on_host)


def _kv_dtype(asked: str | torch.dtype | None) -> torch.dtype | None:
    name = str(asked or "auto").removeprefix("torch.")
    if name != "auto" and name not in KV_DTYPES:
        raise ClikartError(f"kv_dtype must be auto or one of {', '.join(KV_DTYPES)}, not {name}.")
    return KV_DTYPES.get(name)
