"""The other implementations. Each takes a `Problem`, and returns `step(copy) -> output`.

A peer gets the cache layout that suits it, and its append is one launch for keys and values
together. It raises NotImplementedError for a step that it cannot take.
"""

import inspect
from functools import partial

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from clikart_plugins.ops.attention.planning.balance import ragged
from tests.support.attention_problem import scattered_indices

FLEX_PAGE = 128  # its blocks are its tiles, and smaller ones are much slower


class Cache:
    """Copies of `[2, rows, kv_heads, D]`, in which the problem's keys lie at `places`."""

    def __init__(self, problem, places, rows):
        places = torch.as_tensor(places, device=problem.device).long()
        held = problem.k.new_zeros(2, rows, *problem.k.shape[1:])
        held[:, places] = torch.stack(problem.keys_and_values())
        self._new_places = places[problem.is_new]
        held[:, self._new_places] = 0
        self._copies = [held, *(held.clone() for _ in problem.pools[1:])]
        self._new = torch.stack((problem.k, problem.v)).view(torch.int64)

    def append(self, copy):
        self._copies[copy].view(torch.int64).index_copy_(1, self._new_places, self._new)
        return self._copies[copy]


def padded_cache(problem):
    sequence, key = ragged(problem.lengths)
    longest = int(problem.lengths.max())
    return Cache(problem, sequence * longest + key, len(problem.lengths) * longest), longest


def paged_cache(problem, page_size):
    """The cache, its block table on the host, and its number of pages."""
    past = problem.lengths - problem.counts
    host, pages = scattered_indices(past, problem.counts, page_size, problem.shared)
    sequence, key = ragged(problem.lengths)
    places = host.kvcache_start[sequence, key // page_size] * page_size + key % page_size
    return Cache(problem, places, pages * page_size), host.kvcache_start, pages


def batched_queries(problem):
    """`[B, heads, new, D]`"""
    if np.ptp(problem.counts):
        raise NotImplementedError("it needs the same number of queries in each sequence")
    return problem.q.unflatten(0, (len(problem.counts), -1)).transpose(1, 2)


def on_device(problem, values):
    return torch.as_tensor(np.asarray(values, np.int32), device=problem.device)


def sdpa(problem, backend):
    q = batched_queries(problem)
    cache, longest = padded_cache(problem)
    batch, _, new, _ = q.shape
    past = on_device(problem, problem.lengths - new)
    mask = None
    if np.ptp(problem.lengths) or 1 < new < longest:
        if backend == SDPBackend.FLASH_ATTENTION:
            raise NotImplementedError("it takes no mask")
        keys = torch.arange(longest, device=problem.device)
        hidden = keys > (past[:, None] + keys[:new])[:, None, :, None]
        mask = torch.zeros_like(hidden, dtype=q.dtype).masked_fill_(hidden, -torch.inf)

    def step(copy):
        k, v = cache.append(copy).unflatten(1, (batch, longest)).transpose(2, 3)
        with sdpa_kernel(backend):
            causal = mask is None and new > 1
            out = scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True)
        return out.transpose(1, 2)

    return step


def flash_seqused(problem):
    cache, longest = padded_cache(problem)
    starts = on_device(problem, np.arange(len(problem.lengths) + 1) * longest)
    most = int(problem.counts.max())

    def step(copy):
        k, v = cache.append(copy)
        sizes = (problem.step.cu_seqlens_q, starts, most, longest)
        return torch.ops.aten._flash_attention_forward(
            problem.q, k, v, *sizes, 0.0, most > 1, False, seqused_k=problem.step.cu_seqlens_k
        )[0]

    return step


def flash_varlen(problem):
    from torch.nn.attention.varlen import varlen_attn

    keys = problem.key_starts[-1]
    cache = Cache(problem, np.arange(keys), keys)
    most = int(problem.counts.max())
    starts = on_device(problem, problem.key_starts)
    sizes = (problem.step.cu_seqlens_q, starts, most, int(problem.lengths.max()))
    options = {"window_size": (-1, 0 if most > 1 else -1)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # implied in torch 2.11
        options["enable_gqa"] = True
    return lambda copy: varlen_attn(problem.q, *cache.append(copy), *sizes, **options)


def flex_paged(problem):
    from torch.nn.attention.experimental._paged_attention import PagedAttention
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q = batched_queries(problem)
    batch, _, new, _ = q.shape
    cache, table, pages = paged_cache(problem, FLEX_PAGE)
    paging = PagedAttention(pages, FLEX_PAGE, batch, problem.device)
    sequence, column = ragged(-(-problem.lengths // FLEX_PAGE))
    page, sequence, column = (
        on_device(problem, a).long() for a in (table[sequence, column], sequence, column)
    )
    paging.page_table[sequence, column] = page
    paging.physical_to_logical[sequence, page] = column

    past = on_device(problem, problem.lengths - new)
    span = -(-int(problem.lengths.max()) // FLEX_PAGE) * FLEX_PAGE
    logical = create_block_mask(
        lambda b, h, i, j: j <= past[b] + i, batch, None, new, span, problem.device, FLEX_PAGE
    )
    mask = paging.convert_logical_block_mask(logical)
    torch.compiler.reset()  # or it falls back to eager after a few shapes
    attend = torch.compile(flex_attention, dynamic=False) if q.is_cuda else flex_attention

    def step(copy):
        k, v = cache.append(copy).transpose(1, 2)[:, None]
        return attend(q, k, v, block_mask=mask, enable_gqa=True).transpose(1, 2)

    return step


def cudnn_paged(problem):
    import cudnn

    q = batched_queries(problem)
    batch, _, new, _ = q.shape
    cache, table, pages = paged_cache(problem, 16)
    table = on_device(problem, table)[:, None, :, None]
    counts, lengths = (
        on_device(problem, a).view(batch, 1, 1, 1) for a in (problem.counts, problem.lengths)
    )

    def inputs(copy):
        k, v = cache.append(copy).unflatten(1, (pages, 16)).transpose(2, 3)
        tables = {"paged_attention_k_table": table, "paged_attention_v_table": table}
        return {"q": q, "k": k, "v": v, "seq_len_q": counts, "seq_len_kv": lengths, **tables}

    handle, kind = cudnn.create_handle(), cudnn.data_type
    graph = cudnn.pygraph(
        io_data_type=kind.BFLOAT16,
        intermediate_data_type=kind.FLOAT,
        compute_data_type=kind.FLOAT,
        handle=handle,
    )
    nodes = {name: graph.tensor_like(tensor) for name, tensor in inputs(0).items()}
    result, _ = graph.sdpa(
        name="sdpa",
        **nodes,
        attn_scale=problem.params.scale,
        generate_stats=False,
        use_padding_mask=True,
        use_causal_mask_bottom_right=new > 1,
        paged_attention_max_seq_len_kv=table.shape[2] * 16,
    )
    out = torch.empty_like(q)
    result.set_output(True).set_dim(list(out.shape)).set_stride(list(out.stride()))
    graph.build([cudnn.heur_mode.A])
    workspace = q.new_empty(max(1, graph.get_workspace_size()), dtype=torch.uint8)

    def step(copy):
        bound = {nodes[name]: tensor for name, tensor in inputs(copy).items()}
        cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
        graph.execute({**bound, result: out}, workspace, handle=handle)
        return out.transpose(1, 2)

    return step


def flashinfer_paged(problem):
    import flashinfer

    cache, table, pages = paged_cache(problem, 16)
    held = -(-problem.lengths // 16)
    paging = (np.append(0, held.cumsum()), table[ragged(held)], (problem.lengths - 1) % 16 + 1)
    params = problem.params
    sizes = (*(on_device(problem, a) for a in paging), params.heads, params.kv_heads)
    workspace = problem.q.new_zeros(512 << 20, dtype=torch.uint8)
    types = {"q_data_type": problem.dtype, "kv_data_type": problem.dtype}
    if problem.counts.max() == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)
        wrapper.plan(*sizes, params.head_dim, 16, **types)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace)
        wrapper.plan(problem.step.cu_seqlens_q, *sizes, params.head_dim, 16, causal=True, **types)
    return lambda copy: wrapper.run(
        problem.q, cache.append(copy).unflatten(1, (pages, 16)).unbind()
    )


def folded_sdpa(problem):
    """For decodes of one length: a KV head's query heads pass for one head's tokens."""
    batch, length, params = len(problem.lengths), int(problem.lengths[0]), problem.params
    k, v = problem.keys_and_values()
    new = (problem.k, problem.v)
    if params.latent:
        k, new = torch.cat((k, v), -1), (torch.cat(new, -1),)
    held = torch.stack([k] if params.latent else [k, v]).unflatten(1, (batch, length))
    copies, new = [held.clone() for _ in problem.pools], torch.stack(new)
    q = problem.q.unflatten(1, (params.kv_heads, -1))

    def step(copy):
        copies[copy][:, :, -1] = new
        rows = copies[copy].transpose(2, 3)
        return scaled_dot_product_attention(q, rows[0], rows[-1], scale=params.scale)

    return step


WIDE_PEERS = {"folded-sdpa": folded_sdpa}
"""For heads above 256 and for latents, which the others do not take."""
PEERS = {
    "cudnn-sdpa": partial(sdpa, backend=SDPBackend.CUDNN_ATTENTION),
    "cudnn-paged": cudnn_paged,
    "flash-sdpa": partial(sdpa, backend=SDPBackend.FLASH_ATTENTION),
    "flash-seqused": flash_seqused,
    "flash-varlen": flash_varlen,
    "flashinfer": flashinfer_paged,
    "flex-paged": flex_paged,
}
