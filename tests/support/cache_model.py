"""A toy model that uses a KVCache only through its pools and StepIndices, as a kernel would.

A token's q, k and v depend on the salt and on every token up to it, so a block served to the wrong
prompt, position or layer changes the output. They are exact in every cache dtype, FP8 included.
"""

from zlib import crc32

import ml_dtypes  # noqa: F401 (it gives NumPy the names bfloat16 and float8_e4m3fn)
import numpy as np
import torch

from clikart_trt import KVCache, LayerSpec
from clikart_trt.cache import RecurrentSpec

FULL = LayerSpec(kv_heads=2, head_dim=8)
WINDOW = LayerSpec(kv_heads=2, head_dim=8, window=6)
SLOTS = LayerSpec(kv_heads=2, head_dim=8, layout="continuous")
RECURRENT = RecurrentSpec((3, 5))
FEATURES = np.random.default_rng(0).integers(-8, 9, (4099, 3, 8, 16)).astype(np.float32) / 4


def make_cache(layers, **options):
    return KVCache(layers, **{"max_sequences": 4, "max_seq_len": 64, "block_size": 4} | options)


def as_numpy(tensor):
    return tensor.view(torch.uint8).numpy().view(str(tensor.dtype).removeprefix("torch."))


def plain_attention(q, k, v, window):
    """q `[new, heads, D]` belongs to the last tokens of k and v `[total, heads, D]`."""
    behind = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    seen = (behind >= 0) & (behind < (window or len(k)))
    weights = np.exp(np.einsum("ihd,jhd->hij", q, k) / q.shape[-1]) * seen
    return np.einsum("hij,jhd->hid", weights, v) / weights.sum(-1, keepdims=True)


class ToyModel:
    def __init__(self, cache):
        self.cache = cache
        self.pools = [
            (pool.states.numpy(),)
            if isinstance(spec, RecurrentSpec)
            else (as_numpy(pool.keys), as_numpy(pool.values))
            for spec, pool in zip(cache.layers, cache.pools, strict=True)
        ]
        for part in (part for pool in self.pools for part in pool):
            part[...] = np.nan
        self.tokens = {}
        self.salts = {}

    def add(self, prompt=(), salt=None):
        handle = self.cache.add_sequence(list(prompt), salt=salt)
        return self.adopt(handle, prompt[: self.cache.length(handle)], salt)

    def adopt(self, handle, tokens, salt=None):
        self.tokens[handle], self.salts[handle] = list(tokens), salt
        return handle

    def fork(self, handle):
        return self.adopt(self.cache.fork(handle), self.tokens[handle], self.salts[handle])

    def truncate(self, handle, length):
        self.cache.truncate(handle, length)
        del self.tokens[handle][length:]

    def free(self, handle):
        self.cache.free(handle)
        del self.tokens[handle], self.salts[handle]

    def feed(self, handle, tokens):
        step = self.step([handle], [list(tokens)])
        self.cache.commit()
        return step

    def step(self, handles, chunks, *, with_ids=True, fail=False):
        """Runs a step and checks every layer's output. A failing step writes NaN, and the caller
        rolls it back."""
        ids = [token for chunk in chunks for token in chunk] if with_ids else None
        step = self.cache.prepare_step(handles, [len(chunk) for chunk in chunks], ids)
        assert step.cu_seqlens_q.tolist() == np.cumsum([0, *map(len, chunks)]).tolist()
        states = [
            self._states(self.tokens[handle] + chunk, self.salts[handle])
            for handle, chunk in zip(handles, chunks, strict=True)
        ]
        work, sources = [], []
        for layer, spec in enumerate(self.cache.layers):
            if isinstance(spec, RecurrentSpec):
                sources += self._store(step.for_layer(layer), layer, states, chunks, fail)
                continue
            for b, place in enumerate(self._places(step.for_layer(layer), layer, states)):
                if new := len(chunks[b]):
                    qkv = FEATURES[(states[b] + layer) % len(FEATURES)]
                    qkv = qkv[..., : spec.kv_heads, : spec.head_dim].swapaxes(0, 1)
                    work.append((layer, new, *place, *qkv))
        # All writes come first, so that one which lands in another's block is seen.
        for layer, new, pages, offsets, _, k, v in work:
            (keys, values), pool = self.pools[layer], self.cache.pools[layer]
            place = pages[-new:], slice(None), offsets[-new:]
            keys[place] = np.nan if fail else k[-new:] / pool.key_scale
            values[place] = np.nan if fail else v[-new:] / pool.value_scale
        for source, wanted in sources:
            assert (source == wanted).all()
        if fail:
            return step
        for layer, new, pages, offsets, q, k, v in work:
            (keys, values), pool = self.pools[layer], self.cache.pools[layer]
            window = self.cache.layers[layer].window
            served_k = keys[pages, :, offsets].astype(np.float32) * np.float32(pool.key_scale)
            served_v = values[pages, :, offsets].astype(np.float32) * np.float32(pool.value_scale)
            got = plain_attention(q[-new:], served_k, served_v, window)
            assert np.abs(got - plain_attention(q[-new:], k, v, window)).max() < 1e-5
        for handle, chunk in zip(handles, chunks, strict=True):
            self.tokens[handle] += chunk
        return step

    def _store(self, view, layer, states, chunks, fail):
        """Writes a recurrent layer. Returns each slot to read from, with what it must hold."""
        (slots,), sources = self.pools[layer], []
        for (source, *pairs), own, chunk in zip(
            view.kvcache_start.tolist(), states, chunks, strict=True
        ):
            if not chunk:
                continue
            after = [0, *((own + layer) % 2**23)][-len(chunk) - 1 :]
            assert (source < 0) == (len(own) == len(chunk))
            sources += [(slots[source], after[0])] if source >= 0 else []
            ends = [end for end in pairs[::2] if end]
            assert ends == sorted(set(ends)) and ends[-1] == len(chunk)
            for end, slot in zip(pairs[::2], pairs[1::2], strict=True):
                if end:
                    slots[slot] = np.nan if fail else after[end]
        return sources

    def _states(self, tokens, salt):
        states = [crc32(repr(salt).encode())]
        for token in tokens:
            states.append(crc32(token.to_bytes(4), states[-1]))
        return np.array(states[1:], np.int64)

    def _places(self, view, layer, states):
        """Each sequence's page and offset for every served key, from the device's tensors."""
        served, starts = view.cu_seqlens_k.numpy(), view.kvcache_start.numpy()
        offsets = view.kv_position_offset
        assert view.max_seqlen_k == served.max()
        assert offsets is None or offsets.numpy().any()
        lengths = served if offsets is None else served + offsets.numpy()
        assert lengths.tolist() == [len(one) for one in states]
        if self.cache.layers[layer].layout == "continuous":
            assert (starts == served - np.diff(view.cu_seqlens_q.numpy())).all()
            slots = view.slot_ids.numpy()
            return [(np.full(n, slot), np.arange(n)) for n, slot in zip(served, slots, strict=True)]
        size = self.cache.block_size
        return [
            (table[np.arange(n) // size], np.arange(n) % size)
            for n, table in zip(served, starts, strict=True)
        ]
