"""The row group of cross-attention, on a cache with no model."""

import numpy as np
import pytest
import torch

from clikart_trt.cache import CacheError, CacheFullError, KVCache, LayerSpec

LONGEST = 40


def make(layout="paged", **options):
    own = LayerSpec(kv_heads=2, head_dim=8, layout=layout)
    cross = LayerSpec(kv_heads=1, head_dim=16, layout=layout, encoder_len=LONGEST)
    return KVCache([own, own, cross, cross], 4, 64, dtype=torch.float32, **options)


def encoder(seed, length):
    rng = np.random.default_rng(seed)
    names = [f"cross.{layer}.{part}" for layer in (0, 1) for part in ("key", "value")]
    return {name: rng.standard_normal((1, 1, length, 16), np.float32) for name in names}


def assert_served(cache, handles, encoders, count=1):
    """Reads the keys as a kernel would: through the step's indices."""
    step = cache.prepare_step(handles, [count] * len(handles), [7] * count * len(handles))
    for layer in (0, 1):
        indices, pool = step.for_layer(2 + layer), cache.pools[2 + layer]
        for line, given in enumerate(encoders):
            paged = indices.slot_ids is None
            pages = indices.kvcache_start[line] if paged else indices.slot_ids[line : line + 1]
            for part, rows in (("key", pool.keys), ("value", pool.values)):
                held = rows[pages.long(), 0].flatten(0, 1)[: indices.cu_seqlens_k[line]]
                assert np.array_equal(held, given[f"cross.{layer}.{part}"][0, 0])
    cache.commit()
    cache.check_integrity()


@pytest.mark.parametrize("layout", ["paged", "continuous"])
def test_the_keys_last_through_all_that_a_sequence_can_undergo(layout, tmp_path):
    rng = np.random.default_rng(0)
    # Small enough that the groups take memory from each other, and evict.
    cache = make(layout, memory_bytes=48_000 if layout == "paged" else 110_000)
    live, full = {}, 0
    for _ in range(400):
        action = rng.choice(["add", "fork", "free", "truncate", "offload", "save", "step", "step"])
        handle = int(rng.choice(list(live))) if live else None
        try:
            if action == "add" or handle is None:
                seed = int(rng.integers(8))
                given = encoder(seed, 5 + 5 * seed)
                live[cache.add_sequence([7] * 20, encoder=given)] = given
            elif action == "fork":
                live[cache.fork(handle)] = live[handle]
            elif action == "free":
                cache.free(handle)
                del live[handle]
            elif action == "truncate":
                cache.truncate(handle, cache.length(handle) // 2 * int(rng.integers(2)))
            elif action == "offload":
                given = live.pop(handle)
                cache.offload(handle)
                cache.restore(handle)
                live[handle] = given
            elif action == "save":
                cache.save(handle, tmp_path / "sequence")
                live[cache.load(tmp_path / "sequence")] = live[handle]
            elif ready := [h for h in rng.permutation(list(live)).tolist() if cache.length(h) < 55]:
                assert_served(cache, ready, [live[h] for h in ready], int(rng.integers(1, 10)))
        except CacheFullError:
            full += 1
        cache.check_integrity()
    assert full and cache.stats().evictions
    for handle in live:
        cache.free(handle)
    assert cache.stats().used_bytes == 0


def test_a_prefix_and_the_encoder_s_keys_are_shared_only_with_the_same_input_and_salt():
    cache, prompt = make(), [7] * 40
    first = cache.add_sequence(prompt, encoder=encoder(0, 33))
    assert_served(cache, [first], [encoder(0, 33)], 40)

    def added(**options):
        before = cache.stats().groups[1].used_blocks
        handle = cache.add_sequence(prompt, **options)
        return cache.length(handle), cache.stats().groups[1].used_blocks - before

    assert added(encoder=encoder(0, 33)) == (32, 0)
    assert added(encoder=encoder(1, 33)) == (0, 3)
    assert added(encoder=encoder(0, 33), salt="other") == (0, 3)


def test_a_sequence_that_is_refused_leaves_nothing():
    cache = make(memory_bytes=14_000)
    for given, error, cause in [
        (None, CacheError, "encoder-decoder"),
        (encoder(0, LONGEST + 1), CacheError, "takes 1 to 40"),
        (encoder(0, LONGEST), CacheFullError, "more bytes"),
    ]:
        with pytest.raises(error, match=cause):
            cache.add_sequence(encoder=given)
        assert (cache.stats().sequences, cache.stats().used_bytes) == (0, 0)
        cache.check_integrity()
