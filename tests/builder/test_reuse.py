"""A second build takes over only what would come out the same."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from clikart_builder import build
from clikart_builder.targets import artifacts, reuse
from clikart_trt import KVSpecOptions
from tests.support.models import tiny_checkpoint


@pytest.mark.rtx
def test_only_what_still_holds_is_reused(tmp_path, monkeypatch):
    model, ran = shutil.copytree(tiny_checkpoint(), tmp_path / "model"), set()
    stages = (reuse, "calibrate"), (artifacts, "measure_rounding"), (artifacts, "build_plans")
    for module, name in stages:
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, n=name, f=real, **k: ran.add(n) or f(*a, **k))

    def work(out, past=150, batch=4):
        ran.clear()
        kv = KVSpecOptions(batch=batch, past_len_max=past)
        bundle = build(model, tmp_path / out, kv=kv, max_tokens=64, backend="tensorrt-rtx")
        bundle.check()
        return bundle.manifest

    first = work("a")
    everything, second = ran.copy(), work("b", past=120)
    assert (len(everything), ran) == (3, set())
    assert (second.artifacts, second.kv_amax) == (first.artifacts, first.kv_amax)
    (tmp_path / "a/tensorrt-rtx/001.plan").write_bytes(b"damaged")
    work("b", past=200)
    assert ran == {"calibrate", "build_plans"}
    work("b", batch=8)
    assert ran == {"build_plans"}
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"][-1] += 1  # a token that no sample has
    save_file(weights, model / "model.safetensors")
    work("b", batch=8)
    assert ran == everything
