"""The attention op on the CUDA kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from clikart_plugins.cuda.launcher import Kernel, Launcher, cuda_launcher
from clikart_plugins.cuda.uploads import UploadRing
from clikart_plugins.errors import ClikartError
from clikart_plugins.indices import IndexAddresses
from clikart_plugins.ops.attention.params import AttentionParams, FusedAttention
from clikart_plugins.ops.attention.planning import Planner, WorkList
from clikart_plugins.ops.attention.variant import (
    THREADS,
    Variant,
    append_blocks,
    choose_variant,
    partial_floats,
)

if TYPE_CHECKING:
    from clikart_plugins.indices import StepIndices
    from clikart_plugins.state import LayerPool

UNBOUNDED = 1 << 30  # a window or a page that holds any sequence
ALIGNMENT = 16
ELEMENT_BYTES = 2


class Args(ctypes.Structure):
    """The kernels' one parameter, as `csrc/args.cuh` declares it."""

    _fields_ = tuple(
        (name, kind)
        for kind, names in (
            (ctypes.c_void_p, "q k v angles out cu_seqlens_q cu_seqlens_k pages work_list"),
            (ctypes.c_void_p, "keys values workspace counters slopes sinks norm_weights"),
            (ctypes.c_int64, "page_stride head_stride"),
            (ctypes.c_int32, "q_token_bytes q_group_bytes q_head_bytes"),
            (ctypes.c_int32, "kv_token_bytes k_head_bytes v_head_bytes"),
            (ctypes.c_int32, "tokens kv_heads group page_size pages_per_sequence"),
            (ctypes.c_int32, "window causal workspace_rows"),
            (ctypes.c_float, "scale softcap key_scale value_scale epsilon"),
        )
        for name in names.split()
    )


class _WorkList(WorkList):
    """With its place in the buffer of work lists."""

    def __init__(self, planner: Planner, group: int, start: int) -> None:
        super().__init__(planner)
        self.group, self.start = group, start


class _Layer(NamedTuple):
    params: AttentionParams
    pool: LayerPool
    work: _WorkList
    attend: Kernel
    append: Kernel
    args: Args
    indices: IndexAddresses


class KernelAttention:
    """An `Executor`. Its layers share one workspace, so run them on one stream.

    A CUDA graph captured in a decode step, or before the first `plan`, replays any decode step
    that fits its tokens. One captured in any other step replays every step that fits.
    """

    splits_heads = True

    def __init__(
        self,
        layers: Sequence[AttentionParams],
        pools: Sequence[LayerPool],
        *,
        dtype: torch.dtype,
        max_tokens: int,
        launcher: Launcher | None = None,
    ) -> None:
        """Compiles and loads the kernels, and allocates all that they will need."""
        self._device = device = pools[0].keys.device
        if launcher is None and device.type != "cuda":
            raise ClikartError(f"The attention kernels need a cache on a GPU, not on {device}.")
        self._launcher = launcher or cuda_launcher(device.index)
        self._dtype = dtype
        self._max_tokens = max_tokens
        self._tokens = 0
        self._constants: list[torch.Tensor] = []

        work_lists: dict[tuple[int, Planner], _WorkList] = {}
        self._layers: list[_Layer] = []
        words, load = 0, partial(self._launcher.load, threads=THREADS)
        for params, pool in zip(layers, pools, strict=True):
            variant = self._variant(params, pool)
            planner = self._planner(params, pool, variant)
            if (pool.group, planner) not in work_lists:
                work_lists[pool.group, planner] = _WorkList(planner, pool.group, words)
                words += planner.capacity + -planner.capacity % (ALIGNMENT // 4)
            indices = (getattr(pool.indices, name).data_ptr() for name in IndexAddresses._fields)
            self._layers.append(
                _Layer(
                    params,
                    pool,
                    work_lists[pool.group, planner],
                    load(variant.source, "attention", shared_bytes=variant.shared_bytes),
                    load(variant.source, "append"),
                    self._fixed_args(params, pool, planner),
                    IndexAddresses(*indices),
                )
            )
        self._work_lists = list(work_lists.values())

        rows = max(layer.args.kv_heads * layer.args.workspace_rows for layer in self._layers)
        width = max(partial_floats(params.head_dim) for params in layers)
        self.workspace = torch.empty(rows * width, dtype=torch.float32, device=device)
        self.counters = torch.zeros(rows, dtype=torch.int32, device=device)
        self._words = torch.zeros(words, dtype=torch.int32, device=device)  # all zero is idle
        self._ring = UploadRing(self._words)
        for layer in self._layers:
            layer.args.workspace = self.workspace.data_ptr()
            layer.args.counters = self.counters.data_ptr()
            layer.args.work_list = self._words[layer.work.start :].data_ptr()

    def plan(self, step: StepIndices) -> None:
        tokens = step.host.cu_seqlens_q.item(-1)
        if tokens > self._max_tokens:
            raise ClikartError(
                f"The step has {tokens} tokens, and the limit is {self._max_tokens}."
            )
        staged = self._ring.acquire()
        spans = []
        for work in self._work_lists:
            work.update(step.for_group(work.group).host)
            start, stop = work.start, work.start + len(work.words)
            staged[start:stop] = work.words
            spans.append((start, stop))
        self._ring.send(*spans)
        self._tokens = tokens

    def run(self, layer: int, *tensors: torch.Tensor) -> None:
        """`tensors` are the op's inputs, as a rule q, k and v, and then the output."""
        this = self._layers[layer]
        tokens, params = len(tensors[0]), this.params
        for name, tensor in zip((*params.inputs, *params.outputs), tensors, strict=True):
            dtype = torch.float32 if name in params.wide else self._dtype
            wanted = ((tokens, *_token_shape(params, name)), dtype, self._device)
            found = (tuple(tensor.shape), tensor.dtype, tensor.device)
            if found != wanted or not tensor.is_contiguous() or tensor.data_ptr() % ALIGNMENT:
                raise ClikartError(
                    f"Layer {layer} needs {name} contiguous, {ALIGNMENT}-byte aligned and {wanted}."
                    f" It is {found}, with strides {tensor.stride()}."
                )
        addresses = (tensor.data_ptr() for tensor in tensors)
        self.enqueue(layer, tokens, *addresses, this.indices, self._launcher.current_stream())

    def enqueue(self, layer: int, tokens: int, *arguments: Any) -> None:
        """`run` on the tensors' device addresses, which the `IndexAddresses` and a stream follow.

        It neither allocates nor synchronizes.
        """
        *inputs, out, indices, stream = arguments
        if tokens < self._tokens:
            raise ClikartError(f"The planned step has {self._tokens} tokens, and q only {tokens}.")
        if not tokens:
            return
        params, _, work, attend, append, args, _ = self._layers[layer]
        if isinstance(params, FusedAttention):
            args.angles = inputs[1] if params.wide else None
            columns = params.q_columns, params.k_columns, params.v_columns
            inputs = [inputs[0] + ELEMENT_BYTES * first for first, *_ in columns]
        args.q, args.k, args.v = (*inputs, None, None)[:3]
        args.out, args.tokens = out, tokens
        args.cu_seqlens_q, args.cu_seqlens_k = indices.cu_seqlens_q, indices.cu_seqlens_k
        args.pages = indices.slot_ids if work.planner.page_size is None else indices.kvcache_start
        if params.stored and (work.lists_owners or not work.planner.decode_appends):
            append((tokens, append_blocks(params)), args, stream)
        attend((params.kv_heads, work.planner.workers), args, stream)

    def _variant(self, params: AttentionParams, pool: LayerPool) -> Variant:
        fp8 = pool.keys.dtype == torch.float8_e4m3fn
        params.check_supported(fp8=fp8)
        _check_pool(params, pool, self._dtype)
        return choose_variant(
            self._launcher.target,
            params.head_dim,
            bf16=self._dtype == torch.bfloat16,
            fp8=fp8,
            page_size=_page_size(pool) or UNBOUNDED,
            softcap=params.softcap is not None,
            alibi=params.alibi_slopes is not None,
            chunked=params.chunked,
            latent=params.latent,
            norm=_norm_weights(params) is not None,
            rotary_dim=getattr(params, "rotary_dim", 0),
            interleaved=getattr(params, "interleaved", False),
        )

    def _planner(self, params: AttentionParams, pool: LayerPool, variant: Variant) -> Planner:
        blocks = self._launcher.target.multiprocessors * variant.blocks_per_sm
        return Planner(
            group=params.heads // params.kv_heads,
            window=params.window and min(params.window, UNBOUNDED),
            chunked=params.chunked,
            causal=params.causal,
            page_size=_page_size(pool),
            fp8=variant.fp8,
            max_rows=variant.max_rows,
            workers=max(1, blocks // params.kv_heads),
            max_sequences=len(pool.indices.cu_seqlens_k),
            max_tokens=self._max_tokens,
        )

    def _fixed_args(self, params: AttentionParams, pool: LayerPool, planner: Planner) -> Args:
        return Args(
            keys=pool.keys.data_ptr(),
            values=pool.values.data_ptr(),
            slopes=self._constant(params.alibi_slopes),
            sinks=self._constant(params.sinks),
            norm_weights=self._constant(_norm_weights(params)),
            epsilon=getattr(params, "epsilon", None) or 0.0,
            **_input_strides(params),
            page_stride=pool.keys.stride(0) * pool.keys.itemsize,
            head_stride=pool.keys.stride(1) * pool.keys.itemsize,
            kv_heads=params.kv_heads,
            group=planner.group,
            page_size=planner.page_size or UNBOUNDED,
            pages_per_sequence=pool.indices.kvcache_start.stride(0) if planner.page_size else 1,
            window=planner.window or UNBOUNDED,
            causal=planner.causal,
            workspace_rows=planner.workspace_rows,
            scale=params.scale,
            softcap=params.softcap or 0.0,
            key_scale=pool.key_scale if planner.fp8 else 1.0,
            value_scale=pool.value_scale if planner.fp8 else 1.0,
        )

    def _constant(self, values: Sequence[float] | None) -> int | None:
        if values is None:
            return None
        self._constants.append(torch.tensor(values, dtype=torch.float32, device=self._device))
        return self._constants[-1].data_ptr()


def _token_shape(params: AttentionParams, name: str) -> tuple[int, ...]:
    if isinstance(params, FusedAttention):
        return (
            getattr(params, {"qkv": "width", "angles": "rotary_dim", "out": "out_width"}[name]),
        )
    if name in params.stored:
        return params.kv_heads, params.stored_dim
    return params.heads, params.head_dim


def _input_strides(params: AttentionParams) -> dict[str, int]:
    if isinstance(params, FusedAttention):
        q = (params.width, *params.q_columns[1:])
        kv = (params.width, params.k_columns[1], params.v_columns[1])
    else:
        width, stored = params.heads * params.head_dim, params.stored_dim
        q = (width, width // params.kv_heads, params.head_dim)
        kv = (params.kv_heads * stored, stored, stored)
    names = ("q_token", "q_group", "q_head", "kv_token", "k_head", "v_head")
    return {f"{name}_bytes": ELEMENT_BYTES * n for name, n in zip(names, q + kv, strict=True)}


def _norm_weights(params: AttentionParams) -> tuple[float, ...] | None:
    if isinstance(params, FusedAttention) and params.q_norm and params.k_norm:
        return params.q_norm + params.k_norm
    return None


def _page_size(pool: LayerPool) -> int | None:
    return pool.keys.shape[2] if pool.indices.kvcache_start.ndim == 2 else None


def _check_pool(params: AttentionParams, pool: LayerPool, dtype: torch.dtype) -> None:
    keys, values = pool.keys, pool.values
    if dtype not in (torch.float16, torch.bfloat16):
        raise ClikartError(f"The attention kernels take float16 or bfloat16, not {dtype}.")
    if keys.dtype not in (dtype, torch.float8_e4m3fn):
        raise ClikartError(
            f"Attention in {dtype} needs a cache of that type or of torch.float8_e4m3fn, "
            f"and this one holds {keys.dtype}."
        )
    if (keys.shape[1], keys.shape[3]) != (params.kv_heads, params.stored_dim):
        raise ClikartError(
            f"The layer has {params.kv_heads} KV heads of {params.stored_dim}, and its cache "
            f"{keys.shape[1]} of {keys.shape[3]}."
        )
    if params.latent and pool.key_scale != pool.value_scale:
        raise ClikartError("The two halves of a latent need the same FP8 scale.")
    offsets = [keys.data_ptr(), values.data_ptr(), *(n * keys.itemsize for n in keys.stride()[:2])]
    alike = (keys.dtype, keys.stride()) == (values.dtype, values.stride())
    if not alike or not keys[0, 0].is_contiguous() or any(n % ALIGNMENT for n in offsets):
        raise ClikartError(
            f"The key and value pools need equal strides, and contiguous blocks at multiples of "
            f"{ALIGNMENT} bytes. Their strides are {keys.stride()} and {values.stride()}."
        )
