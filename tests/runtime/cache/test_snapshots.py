"""Offload, saved sequences, transformers' caches and FP8."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from clikart_trt.cache import CacheError, CacheFullError, kv_cache
from tests.support.cache_model import FULL, SLOTS, WINDOW, ToyModel, make_cache

PROMPT = list(range(100, 122))
LAYERS = [WINDOW, FULL, SLOTS]
FP8 = {"dtype": torch.float8_e4m3fn, "kv_amax": [(2.0, 30.0)] * 3}
VERSION_1 = Path(__file__).with_name("sequence-v1.safetensors")


def past_the_window(**options):
    model = ToyModel(make_cache(LAYERS, fingerprint="toy", **options))
    handle = model.add()
    model.feed(handle, PROMPT[:-1])
    model.feed(handle, PROMPT[-1:])
    return model, handle


@pytest.mark.parametrize("options", [{}, FP8, {"prefix_reuse": False}])
def test_offload_gives_up_the_memory_and_the_place(options):
    model, handle = past_the_window(max_sequences=1, **options)
    cache, used = model.cache, model.cache.stats().used_bytes
    cache.offload(handle)
    assert cache.is_offloaded(handle) and cache.length(handle) == 22
    assert cache.stats().used_bytes == 0
    with pytest.raises(CacheError, match="restore"):
        cache.prepare_step([handle], [1])

    other = model.add()
    model.feed(other, [1] * 64)
    with pytest.raises(CacheFullError):
        cache.restore(handle)
    model.free(other)
    cache.restore(handle)
    assert cache.stats().used_bytes == used
    model.feed(handle, [1, 2, 3])


def test_restored_forks_share_their_prompt_again():
    model = ToyModel(make_cache([FULL]))
    parent = model.add()
    model.feed(parent, PROMPT)
    child = model.fork(parent)
    model.cache.offload(child)
    model.cache.restore(child)
    assert model.cache.stats().groups[0].used_blocks == 7


def test_a_restore_that_fails_while_copying_loses_nothing(monkeypatch):
    model, handle = past_the_window()
    model.cache.offload(handle)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(kv_cache, "write_row", None)
        model.cache.restore(handle)
    model.cache.check_integrity()
    model.cache.restore(handle)
    model.feed(handle, [1])


@pytest.mark.gpu
def test_offloaded_keys_are_pinned():
    cache = make_cache(LAYERS, device="cuda")
    handle = cache.add_sequence()
    cache.prepare_step([handle], [9])
    cache.offload(handle)
    assert all(layer.stored.is_pinned() for layer in cache.snapshot(handle).layers)


@pytest.mark.parametrize("saved", [{}, FP8])
@pytest.mark.parametrize("loaded", [{"block_size": 5}, {"dtype": torch.bfloat16}, FP8])
def test_a_file_loads_into_any_layout_block_size_and_dtype(tmp_path, saved, loaded):
    model, handle = past_the_window(**saved)
    model.cache.save(handle, tmp_path / "é b.safetensors")
    layers = [replace(WINDOW, layout="continuous"), SLOTS, FULL]
    other = ToyModel(make_cache(layers, fingerprint="toy", **loaded))
    copy = other.adopt(other.cache.load(tmp_path / "é b.safetensors"), PROMPT)
    other.feed(copy, [1, 2, 3])
    other.cache.check_integrity()


def test_coarser_keys_are_not_offered_to_other_prompts(tmp_path):
    model, handle = past_the_window(**FP8)
    model.cache.save(handle, tmp_path / "fp8")
    for options, reused in [(FP8, 20), ({}, 0)]:
        cache = make_cache([replace(WINDOW, window=2), FULL, FULL], fingerprint="toy", **options)
        cache.load(tmp_path / "fp8")
        assert cache.length(cache.add_sequence(PROMPT)) == reused


def test_another_process_continues_a_saved_sequence(tmp_path):
    model, handle = past_the_window()
    model.cache.save(handle, tmp_path / "saved")
    script = f"""
import sys
sys.path[:] = {sys.path!r}
from tests.support.cache_model import *
model = ToyModel(make_cache([WINDOW, FULL, SLOTS], fingerprint="toy"))
model.feed(model.adopt(model.cache.load(sys.argv[1]), {PROMPT}), [1, 2, 3])
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "saved"], check=True)


def test_a_version_1_file_still_loads():
    model = ToyModel(make_cache(LAYERS, fingerprint="toy"))
    model.feed(model.adopt(model.cache.load(VERSION_1), PROMPT), [1, 2, 3])


@pytest.mark.parametrize(
    ("layers", "options", "cause"),
    [
        (LAYERS, {"fingerprint": "other"}, "another model"),
        (LAYERS[:2], {}, "3 layers"),
        ([WINDOW, FULL, replace(FULL, head_dim=4)], {}, "Layer 2"),
        ([FULL] * 3, {}, "needs them from 0"),
        (LAYERS, {"max_seq_len": 20}, "limit is 20"),
    ],
)
def test_a_file_that_does_not_suit_is_refused(layers, options, cause):
    cache = make_cache(layers, **{"fingerprint": "toy"} | options)
    with pytest.raises(CacheError, match=cause):
        cache.load(VERSION_1)
    assert cache.stats().used_bytes == cache.stats().sequences == 0


def test_damaged_foreign_and_newer_files_are_refused_by_name(tmp_path):
    data, tensors = VERSION_1.read_bytes(), load_file(VERSION_1)
    with safe_open(VERSION_1, "pt") as file:
        save_file(tensors, tmp_path / "newer", file.metadata() | {"format_version": "3"})
    save_file(tensors, tmp_path / "weights")
    (tmp_path / "cut").write_bytes(data[:-10])
    (tmp_path / "flipped").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    causes = {
        "newer": "Upgrade",
        "weights": "not a sequence",
        "cut": "damaged",
        "flipped": "checksum",
        "absent": "No such file",
    }
    for name, cause in causes.items():
        with pytest.raises(CacheError, match=f"{name}.*{cause}"):
            make_cache(LAYERS, fingerprint="toy").load(tmp_path / name)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    model, handle = past_the_window()
    (tmp_path / "saved").write_bytes(b"old")
    monkeypatch.setattr("clikart_trt.cache.snapshot.save_file", disk_full)
    with pytest.raises(CacheError, match="No space"):
        model.cache.save(handle, tmp_path / "saved")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("layout", ["paged", "continuous"])
@pytest.mark.parametrize(("window", "length"), [(6, 22), (1, 64)])
def test_an_imported_window_serves_no_prefix_whose_keys_it_lacks(layout, window, length):
    layers, tokens = [replace(WINDOW, layout=layout, window=window)], list(range(length))
    source, model = ToyModel(make_cache(layers)), ToyModel(make_cache(layers))
    source.feed(source.add(), tokens)
    model.cache.from_past_key_values(source.cache.to_past_key_values(0), tokens)
    model.cache.check_integrity()
    for shared in range(1, length):
        handle = model.add([*tokens[:shared], 99])
        model.feed(handle, [98])
        model.free(handle)


def test_fp8_keeps_values_to_a_sixteenth_and_clamps_outliers():
    cache = make_cache([FULL], dtype=torch.float8_e4m3fn, kv_amax=[(5000.0, 0.01)])
    keys = torch.linspace(500, 9000, 80).view(1, 2, 5, 8)
    values = keys / 500_000
    values[0, 0, 0, 0] = 1e6
    got_keys, got_values = (
        cache.snapshot(cache.from_past_key_values([(keys, values)])).layers[0].read()
    )

    torch.testing.assert_close(got_keys, keys[0], rtol=1 / 16, atol=0)
    torch.testing.assert_close(got_values[1], values[0, 1], rtol=1 / 16, atol=0)
    assert got_values[0, 0, 0] == 448 * cache.pools[0].value_scale
    assert cache.bytes_needed(64) * 2 == make_cache([FULL]).bytes_needed(64)


@pytest.mark.parametrize(
    ("past", "cause"),
    [
        ([(torch.zeros(2, 2, 5, 8),) * 2], "one unpadded sequence"),
        ([(torch.zeros(1, 3, 5, 8),) * 2], "shape"),
        ([(torch.zeros(1, 2, 5, 8),) * 2] * 2, "2 layers"),
        (None, "use_cache=True"),
    ],
)
def test_past_key_values_that_do_not_suit_are_refused(past, cause):
    with pytest.raises(CacheError, match=cause):
        make_cache([FULL]).from_past_key_values(past)
