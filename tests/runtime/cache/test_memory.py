from dataclasses import replace

import pytest

from clikart_trt import KVCache, LayerSpec
from clikart_trt.cache import CacheFullError
from tests.support.cache_model import FULL, SLOTS, WINDOW, ToyModel, make_cache

SMALL = LayerSpec(kv_heads=1, head_dim=8)


def used_at_32k(window):
    layers = [replace(SMALL, window=window)] * 5 + [SMALL]
    cache = KVCache(layers, max_sequences=1, max_seq_len=32_768)
    handle = cache.add_sequence()
    for count in [512] * 63 + [511, 1]:
        cache.prepare_step([handle], [count], range(count))
    return cache.stats().used_bytes


def test_five_windowed_layers_to_one_full_take_a_fifth_of_the_memory():
    assert used_at_32k(None) / used_at_32k(1024) == pytest.approx(5.19, abs=0.01)


def test_eight_forks_of_a_prompt_take_little_more_than_one():
    cache = KVCache([SMALL], max_sequences=9, max_seq_len=2048)
    parent = cache.add_sequence()
    cache.prepare_step([parent], [1000], range(1000))
    one = cache.stats().used_bytes
    cache.prepare_step([parent] + [cache.fork(parent) for _ in range(8)], [1] * 9, range(9))
    assert cache.stats().used_bytes / one == pytest.approx(1.13, abs=0.01)


def test_windowed_and_full_layers_have_no_fixed_split():
    model = ToyModel(make_cache([WINDOW, WINDOW, WINDOW, FULL], num_blocks=7, max_sequences=7))
    long = model.add()
    for token in range(64):
        model.feed(long, [token])
    assert [group.used_blocks for group in model.cache.stats().groups] == [2, 16]

    model.free(long)
    short = [model.add() for _ in range(7)]
    model.step(short, [[100 + i] * 4 for i in range(7)])
    assert [group.used_blocks for group in model.cache.stats().groups] == [7, 7]
    assert model.cache.free_bytes == 0


def test_a_budget_in_bytes_bounds_the_one_allocation():
    cache = make_cache([WINDOW, FULL, FULL, SLOTS], memory_bytes=50_000)
    storages = {pool.keys.untyped_storage().data_ptr() for pool in cache.pools}
    assert len(storages) == 1
    assert cache.pools[0].keys.untyped_storage().nbytes() == 50_000
    assert cache.capacity_bytes > 49_000


def test_a_share_of_free_memory_leaves_the_reserve_out(monkeypatch):
    monkeypatch.setattr("clikart_trt.cache.device.memory._free_memory", lambda device: 30_000)
    assert make_cache([FULL], memory_fraction=0.9, reserve_bytes=10_000).capacity_bytes == 18_000
    assert make_cache([FULL]).capacity_bytes == 15_000


def test_a_step_that_does_not_fit_gives_the_numbers_and_changes_nothing():
    model = ToyModel(make_cache([FULL], num_blocks=4))
    cache, a, b = model.cache, model.add(), model.add()
    model.feed(a, range(9))
    before, block = cache.stats(), cache.stats().groups[0].block_bytes

    assert cache.fits([a, b], [3, 4]) and not cache.fits([a, b], [4, 4])
    with pytest.raises(CacheFullError, match=r"512 more bytes.*256 of 1,024") as raised:
        cache.prepare_step([a, b], [4, 4])
    assert (raised.value.needed_bytes, raised.value.free_bytes) == (2 * block, block)
    assert cache.stats() == before
    model.step([a, b], [[1] * 3, [2] * 4])


def test_too_many_sequences_and_too_small_a_budget_are_typed_errors():
    cache = make_cache([FULL], max_sequences=1)
    handle = cache.add_sequence()
    for call in (cache.add_sequence, lambda: cache.fork(handle)):
        with pytest.raises(CacheFullError, match="max_sequences of 1"):
            call()
    with pytest.raises(CacheFullError, match="one token needs 256"):
        make_cache([FULL], memory_bytes=100)


@pytest.mark.parametrize("chunk", [1, 3, 7])
def test_a_window_runs_for_ever_in_the_bytes_that_it_says_it_needs(chunk):
    needed = make_cache([WINDOW]).bytes_needed(64, chunk)
    model = ToyModel(make_cache([WINDOW], memory_bytes=needed))
    handle = model.add()
    for _ in range(64 // chunk):
        model.feed(handle, [7] * chunk)
    assert model.cache.stats().peak_bytes == needed
