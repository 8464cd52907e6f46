"""One step of attention on random data, for the kernels' tests and benchmark."""

from itertools import pairwise

import numpy as np
import torch

from clikart_plugins.indices import HostIndices, IndexBuffers, StepIndices
from clikart_plugins.ops.attention.params import AttentionParams, FusedAttention, RotaryAttention
from clikart_plugins.ops.attention.planning.balance import ragged
from clikart_plugins.ops.attention.reference import plain_attention
from clikart_plugins.state import LayerPool

FP8 = torch.float8_e4m3fn
KEY_SCALE, VALUE_SCALE = 0.011, 0.017


def layer(heads, kv_heads, head_dim, **features):
    features.setdefault("scale", head_dim**-0.5)
    return AttentionParams(heads=heads, kv_heads=kv_heads, head_dim=head_dim, **features)


def fused(params, rotary_dim=0, *, interleaved=False, norm=False, by_kv_head=False):
    """`params` on one product: q, k and v whole or by KV head, between columns that it skips."""
    size, group = params.head_dim, params.heads // params.kv_heads
    steps, sizes = (group * size, size), (params.heads * size, params.kv_heads * size)
    if by_kv_head:
        steps, sizes = ((group + 2) * size,) * 2, (group * size, size)
    fields = {name: value for name, value in vars(params).items() if name != "kind"}
    fields |= {"q_columns": (8, steps[0], size), "k_columns": (8 + sizes[0], steps[1])}
    fields |= {"v_columns": (8 + sum(sizes), steps[1])}
    fields |= {"width": (params.heads + 2 * params.kv_heads) * size + 24}
    if norm:
        q_norm, k_norm = map(tuple, np.random.default_rng(0).normal(0.5, 1, (2, size)).tolist())
        fields |= {"q_norm": q_norm, "k_norm": k_norm, "epsilon": 0.05}
    if rotary_dim:
        return RotaryAttention(**fields, rotary_dim=rotary_dim, interleaved=interleaved)
    return FusedAttention(**fields)


def scattered_indices(past, new, page_size=16, shared=(), seed=0):
    """Host indices over shuffled pages, and how many pages that takes. Page 0 is nobody's.

    `page_size` None makes a continuous cache. `shared` lists `(sequences, keys)`: those sequences
    take the pages of the first one's first keys.
    """
    past, new = np.asarray(past, np.int32), np.asarray(new, np.int32)
    starts = np.concatenate([[0], new.cumsum()]).astype(np.int32)
    held = np.ones_like(past) if page_size is None else -(-(past + new) // page_size)
    table = np.zeros((len(past), held.max() + 1), np.int32)
    table[ragged(held)] = 1 + np.random.default_rng(seed).permutation(held.sum())
    for sequences, keys in shared:
        table[list(sequences), : keys // page_size] = table[sequences[0], : keys // page_size]
    pages = (past, table[:, 0].copy()) if page_size is None else (table, None)
    return HostIndices(starts, past + new, *pages, None), int(held.sum()) + 1


class Problem:
    """Sequences with `past` keys get `new` tokens. Every pool row that holds no past key is NaN.

    Each of the `layers` pools is a copy of the first. q, k and v end in `padding` tokens of NaN.
    """

    def __init__(
        self,
        params,
        past,
        new,
        *,
        dtype=torch.float16,
        fp8=False,
        page_size=16,
        shared=(),
        padding=0,
        layers=1,
        device="cpu",
        seed=0,
    ):
        self.params, self.dtype, self.fp8, self.device = params, dtype, fp8, device
        self.shared = shared
        self.host, pages = scattered_indices(past, new, page_size, shared, seed)
        self.lengths, self.counts = self.host.cu_seqlens_k, np.diff(self.host.cu_seqlens_q)
        self.tokens = int(self.counts.sum())
        self._generator = torch.Generator(device).manual_seed(seed)

        tensors = [
            torch.tensor(self.lengths * 0 if a is None else a, device=device) for a in self.host
        ]
        buffers = IndexBuffers(*tensors)
        slots = buffers.slot_ids if page_size is None else None
        self.step = StepIndices(*buffers[:3], slots, None, int(self.lengths.max()), self.host)

        self.q, self.k, self.v = (
            self._random(self.tokens + padding, *sizes)
            for sizes in [(params.heads, params.head_dim)]
            + [(params.kv_heads, params.stored_dim)] * 2
        )
        for tensor in (self.q, self.k, self.v):
            tensor[self.tokens :] = torch.nan
        self.inputs = self.q, self.k, self.v
        if isinstance(params, FusedAttention):
            self._fuse()

        # Where each key of each sequence lies, end to end.
        self.page_size = page_size or int(self.lengths.max())
        table = self.host.kvcache_start if page_size else self.host.slot_ids[:, None]
        sequence, key = ragged(self.lengths)
        self.key_starts = np.concatenate([[0], self.lengths.cumsum()]).tolist()
        self.page = torch.tensor(table[sequence, key // self.page_size], device=device).long()
        self.row = torch.tensor(key % self.page_size, device=device)
        self.is_new = torch.tensor(key >= (self.lengths - self.counts)[sequence], device=device)

        arena = self._random(pages, 2, params.kv_heads, self.page_size, params.stored_dim)
        self.scales = (
            (KEY_SCALE, KEY_SCALE if params.latent else VALUE_SCALE) if fp8 else (1.0, 1.0)
        )
        if fp8:
            arena = self._as_stored(arena, KEY_SCALE)
        empty = torch.ones(pages, self.page_size, dtype=torch.bool, device=device)
        empty[self.page[~self.is_new], self.row[~self.is_new]] = False
        arena.view(torch.uint8).masked_fill_(empty[:, None, None, :, None], 0xFF)
        self.arenas = [arena.clone() for _ in range(layers)]
        self.pools = [LayerPool(a[:, 0], a[:, 1], 0, buffers, *self.scales) for a in self.arenas]

        self.appended = arena
        """What a pool must hold after the step."""
        page, row = self.page[self.is_new], self.row[self.is_new]
        for which, fresh in enumerate((self.k, self.v)):
            stored = self._as_stored(fresh[: self.tokens], self.scales[which])
            arena.view(torch.uint8)[page, which, :, row] = stored.view(torch.uint8)

    def attention(self, make, **options):
        """`make` is an `op.Attention` class. The result has the step planned."""
        layers = [self.params] * len(self.pools)
        attention = make(layers, self.pools, dtype=self.dtype, max_tokens=len(self.q), **options)
        attention.plan(self.step)
        return attention

    def run(self, attention, layer=0):
        out = torch.full_like(self.q, torch.nan)
        flat = isinstance(self.params, FusedAttention)
        attention.run(layer, *self.inputs, out.flatten(1) if flat else out)
        return out

    def keys_and_values(self, keys=slice(None), dtype=None):
        """Both `[keys, kv_heads, D]`, after the append. `keys` runs over all sequences."""
        rows = self.appended.view(torch.uint8)[self.page[keys], :, :, self.row[keys]]
        rows = rows.view(self.appended.dtype)
        return [(rows[:, i].float() * self.scales[i]).to(dtype or self.dtype) for i in range(2)]

    def exact_and_allowed_error(self):
        """The output in float32, and twice the largest error that PyTorch makes in our dtype."""
        exact = self._expected(torch.float32)
        return exact, 2 * (self._expected(self.dtype) - exact).abs().max().item()

    def _expected(self, dtype):
        tokens, keys = (
            list(pairwise(self.host.cu_seqlens_q.tolist())),
            list(pairwise(self.key_starts)),
        )
        outputs = []
        for b in self.counts.nonzero()[0]:
            q = self.q[slice(*tokens[b])].to(dtype)
            k, v = self.keys_and_values(slice(*keys[b]), dtype)
            outputs.append(plain_attention(self.params, q, k, v).float())
        return torch.cat(outputs)

    def _fuse(self):
        """Puts q, k and v in one product, and makes q and k what PyTorch's norm and rotary give."""
        params, size = self.params, self.params.head_dim
        qkv = self.q.new_full((len(self.q), params.width), torch.nan)
        for head in range(params.heads):
            at = np.dot(params.q_columns, (1, *divmod(head, params.heads // params.kv_heads)))
            qkv[:, at : at + size] = self.q[:, head]
        for columns, heads in ((params.k_columns, self.k), (params.v_columns, self.v)):
            for head in range(params.kv_heads):
                qkv[:, (at := np.dot(columns, (1, head))) : at + size] = heads[:, head]
        self.inputs, parts = (qkv,), [self.q.float(), self.k.float()]
        if params.epsilon:
            weights = torch.tensor([params.q_norm, params.k_norm], device=self.device)
            parts = [
                torch.rms_norm(x, [size], w, params.epsilon)
                for x, w in zip(parts, weights, strict=True)
            ]
        if rotary_dim := getattr(params, "rotary_dim", 0):
            angles = 9 * self._random(1, len(qkv), rotary_dim // 2).float()
            tables = angles.cos(), angles.sin()
            how = {"interleaved": params.interleaved, "rotary_embedding_dim": rotary_dim}
            rotate = torch.onnx.ops.rotary_embedding
            parts = [
                rotate(x.swapaxes(0, 1)[None], *tables, **how)[0].swapaxes(0, 1) for x in parts
            ]
            self.inputs = qkv, torch.cat(tables, -1)[0]
        self.q, self.k = (part.to(self.dtype).contiguous() for part in parts)

    def _random(self, *shape):
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=self.dtype)

    def _as_stored(self, values, scale):
        if not self.fp8:
            return values
        # By a tensor, as a GPU would multiply by a plain number's reciprocal.
        divisor = torch.tensor(scale, device=self.device)
        return (values.float() / divisor).clamp_(-448, 448).to(FP8)
