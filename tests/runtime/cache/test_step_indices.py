import gc
import sys

import numpy as np
import pytest
import torch

from clikart_plugins.ops.attention.params import AttentionParams
from clikart_plugins.ops.attention.reference import ReferenceAttention, plain_attention
from clikart_trt import KVCache, LayerSpec
from clikart_trt.cache import CacheError
from clikart_trt.cache.device import step_buffer
from tests.support.cache_model import FULL, SLOTS, WINDOW, make_cache


def test_a_uniform_paged_cache_has_flat_fields_only():
    cache = make_cache([FULL, FULL])
    a, b = cache.add_sequence(), cache.add_sequence()
    cache.prepare_step([a], [6])
    step = cache.prepare_step([b, a], [3, 1])

    assert step.cu_seqlens_q.tolist() == [0, 3, 4]
    assert step.cu_seqlens_k.tolist() == [3, 7]
    assert step.max_seqlen_k == 7
    assert step.kvcache_start.shape == (2, 16)
    assert [step.kvcache_start[0, 0], *step.kvcache_start[1, :2]] == [2, 0, 1]
    assert step.slot_ids is None and step.kv_position_offset is None
    assert step.groups == step.group_of_layer == ()
    assert step.for_layer(1) is step
    assert cache.positions.tolist() == [0, 1, 2, 6]


def test_a_continuous_cache_gives_slots_and_the_lengths_before():
    cache = make_cache([SLOTS])
    a, b = cache.add_sequence(), cache.add_sequence()
    slots = cache.prepare_step([a, b], [6, 2]).slot_ids.tolist()
    step = cache.prepare_step([b, a], [3, 1])

    assert sorted(slots) == [0, 1]
    assert step.slot_ids.tolist() == slots[::-1]
    assert step.kvcache_start.tolist() == [2, 6]
    assert step.cu_seqlens_k.tolist() == [5, 7]
    assert step.kv_position_offset is None


def test_a_window_releases_what_the_first_query_cannot_see():
    cache = make_cache([WINDOW])
    a, b = cache.add_sequence(), cache.add_sequence()
    blocks = cache.prepare_step([a], [8]).kvcache_start[0, :2].tolist()
    assert cache.prepare_step([a], [1]).kv_position_offset is None  # Position 8 sees 3 to 8.

    step = cache.prepare_step([b, a], [2, 9])
    assert step.kv_position_offset.tolist() == [0, 4]
    assert step.cu_seqlens_k.tolist() == [2, 14]
    assert step.kvcache_start[1, 0] == blocks[1]
    assert cache.prepare_step([b], [1]).kv_position_offset is None
    assert not cache.pools[0].indices.kv_position_offset.any()


def test_row_groups_share_their_tensors():
    cache = make_cache([WINDOW, FULL, WINDOW, SLOTS, LayerSpec(kv_heads=1, head_dim=8)])
    step = cache.prepare_step([cache.add_sequence()], [5])

    assert step.group_of_layer == (0, 1, 0, 2, 3)
    assert [pool.group for pool in cache.pools] == [0, 1, 0, 2, 3]
    assert [group.kvcache_start.ndim for group in step.groups] == [2, 2, 1, 2]
    assert all(group.cu_seqlens_q is step.cu_seqlens_q for group in step.groups)
    assert step.kvcache_start is step.groups[0].kvcache_start
    assert step.for_layer(2) is step.groups[0] and step.for_layer(3) is step.groups[2]
    assert step.for_layer(-1) is step and step.for_layer(5) is step


def test_tensors_are_aligned_views_of_one_buffer_at_fixed_addresses():
    cache = make_cache([WINDOW, SLOTS])
    handles = [cache.add_sequence() for _ in range(3)]
    storages = set()
    for batch in (handles, handles[:1], handles[::-1]):
        step = cache.prepare_step(np.array(batch), np.full(len(batch), 11))
        for group, pool in zip(step.groups, cache.pools, strict=True):
            for name, whole in pool.indices._asdict().items():
                if (tensor := getattr(group, name)) is not None:
                    assert tensor.dtype == torch.int32 and tensor.is_contiguous()
                    assert tensor.data_ptr() == whole.data_ptr() and tensor.data_ptr() % 256 == 0
                    assert tensor.tolist() == getattr(group.host, name).tolist()
                    storages.add(tensor.untyped_storage().data_ptr())
    assert len(storages) == 1


def test_the_rows_past_a_step_are_empty_sequences():
    cache = make_cache([FULL])
    handles = [cache.add_sequence() for _ in range(4)]
    cache.prepare_step(handles, [1] * 4)
    cache.prepare_step(handles[:2], [1, 1])
    assert cache.pools[0].indices.cu_seqlens_q.tolist() == [0, 1, 2, 2, 2]
    assert cache.pools[0].indices.cu_seqlens_k.tolist() == [2, 2, 0, 0]


@pytest.mark.parametrize(
    ("handles", "counts", "ids", "cause"),
    [
        ([0, 1], [1, 1], None, "freed"),
        ([9], [1], None, "no sequence 9"),
        ([0, 2, 0], [1, 1, 1], None, "twice"),
        ([2, 0], [1, 60], None, "Sequence 0 would reach 65"),
        ([0], [-1], None, "whole numbers"),
        ([0], np.array([-1]), None, "whole numbers"),
        ([0], [1.5], None, "whole numbers"),
        ([0], np.array([1.0]), None, "whole numbers"),
        ([[0]], [1], None, "Handles"),
        (0, [1], None, "Handles"),
        ([0], [1, 1], None, "2 token counts"),
        ([], [], None, "at least one"),
        ([0], [2], [7], "1 token ids"),
        ([0], [1], [2**32 + 7], "whole numbers"),
        ([0], [1], np.array([[7]]), "flat"),
    ],
)
def test_a_bad_step_is_refused_and_changes_nothing(handles, counts, ids, cause):
    cache = make_cache([FULL])
    a, freed, _ = (cache.add_sequence() for _ in range(3))
    step = cache.prepare_step([a, freed], [5, 1])
    cache.free(freed)
    before = cache.stats()
    with pytest.raises(CacheError, match=cause):
        cache.prepare_step(handles, counts, ids)
    assert cache.stats() == before and step.cu_seqlens_k.tolist() == [5, 1]
    cache.rollback()
    assert cache.length(a) == 0


def test_a_list_of_handles_may_be_changed_between_steps():
    cache = make_cache([FULL])
    handles = [cache.add_sequence()]
    cache.prepare_step(handles, [3])
    handles[0] = cache.add_sequence()
    assert cache.prepare_step(handles, [1]).cu_seqlens_k.tolist() == [1]


@pytest.mark.parametrize(
    "options",
    [
        {"block_size": 0},
        {"max_sequences": 0},
        {"device": "gpu"},
        {"num_blocks": 2, "memory_bytes": 10**6},
        {"memory_fraction": 1.5},
        {"dtype": torch.int8},
        {"dtype": torch.float8_e4m3fn},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(CacheError):
        make_cache([FULL], **options)


@pytest.mark.parametrize("fields", [{"window": 0}, {"layout": "concat"}, {"kv_heads": 1.5}])
def test_a_bad_layer_is_refused(fields):
    with pytest.raises(CacheError, match=next(iter(fields))):
        LayerSpec(**{"kv_heads": 1, "head_dim": 8} | fields)


def python_lines_per_decode(batch, layers):
    cache = make_cache([WINDOW, FULL, SLOTS] * layers, max_sequences=batch)
    handles = [cache.add_sequence() for _ in range(batch)]
    counts = [9 + i % 4 for i in range(batch)]
    cache.prepare_step(handles, counts, range(sum(counts)))
    cache.commit()
    ones, ids, lines = [1] * batch, list(range(batch)), 0

    def count(frame, event, arg):
        nonlocal lines
        lines += event == "line"
        return count

    gc.collect()  # or the finalizers of earlier tests would count
    outer = sys.gettrace()
    sys.settrace(count)
    try:
        for _ in range(8):
            cache.prepare_step(handles, ones, ids)
            cache.commit()
    finally:
        sys.settrace(outer)
    return lines


def test_a_decode_step_loops_over_neither_sequences_nor_layers():
    python_lines_per_decode(8, 1)  # NumPy imports some of itself on first use.
    assert python_lines_per_decode(8, 1) == python_lines_per_decode(256, 10)


def test_a_long_context_decode_uploads_only_what_changed(monkeypatch):
    sent = []
    monkeypatch.setattr(step_buffer, "shares_host_memory", lambda device: False)
    monkeypatch.setattr(step_buffer.UploadRing, "send", lambda ring, *spans: sent.append(spans))
    cache = KVCache([LayerSpec(kv_heads=1, head_dim=1)], max_sequences=8, max_seq_len=131_072)
    handles = [cache.add_sequence() for _ in range(8)]
    cache.prepare_step(handles, [128_000] * 8)
    step = cache.prepare_step(handles, [1] * 8)

    ((start, stop),) = sent[-1]
    assert stop - start < 300
    assert step.kvcache_start.tolist() == step.host.kvcache_start.tolist()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_attention_op_sees_the_same_keys_as_with_no_cache(device):
    specs = [WINDOW, FULL, SLOTS]
    # A table this wide is patched, rather than sent whole.
    cache = make_cache(specs, max_seq_len=20_000, dtype=torch.float32, device=device)
    layers = [
        AttentionParams(heads=4, kv_heads=2, head_dim=8, scale=0.4, window=spec.window)
        for spec in specs
    ]
    attention = ReferenceAttention(layers, cache.pools, dtype=torch.float32, max_tokens=64)
    generator = torch.Generator().manual_seed(0)
    history = {cache.add_sequence(): torch.empty(0, 8, 8, device=device)}

    for turn, count in enumerate([13, 1, 1, 1, 6, 1, 1, 1, 1]):
        if turn in (1, 3):
            history[cache.fork(0)] = history[0]
        if turn == 5:
            cache.offload(1)
            cache.restore(1)
        handles = list(history)[:: (-1) ** (turn // 3)]
        attention.plan(cache.prepare_step(handles, [count] * len(handles)))
        new = torch.randn(len(handles) * count, 8, 8, generator=generator).to(device)
        for handle, own in zip(handles, new.split(count), strict=True):
            history[handle] = torch.cat([history[handle], own])
        for layer, params in enumerate(layers):
            q, k, v = (part.contiguous() for part in new.split([4, 2, 2], dim=1))
            out = torch.empty_like(q)
            attention.run(layer, q, k, v, out)
            for handle, got in zip(handles, out.split(count), strict=True):
                q, k, v = history[handle].split([4, 2, 2], dim=1)
                expected = plain_attention(params, q[-count:], k, v)
                torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
