"""Verification passes what is right, and fails each planted fault at the right layer."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from clikart_builder import build
from clikart_builder.decoder.oracle import Oracle
from clikart_builder.layouts.packed.pack import pack
from clikart_builder.layouts.packed.run import PackedRun
from clikart_builder.sources.find import resolve
from clikart_builder.verification import verify
from clikart_builder.verification.transformers_oracle import TransformersOracle
from clikart_plugins.ops.attention.cpu import CpuAttention
from clikart_plugins.ops.attention.reference import ReferenceAttention
from clikart_trt import ClikartError, KVCache, KVSpecOptions
from clikart_trt.bundle import Bundle
from clikart_trt.check.schedule import schedule
from clikart_trt.specs import Limits
from tests.support import cli, double
from tests.support.models import TINY_KV, tiny_bundle, tiny_checkpoint, tiny_model

DEEP = {"num_hidden_layers": 4}
CASES = {"ragged prefill", "chunked prefill", "decode", "across a block edge", "past the window"}


def failed(report):
    return {row.case for row in report.comparisons if not row.passed}


def planted(layer, config=DEEP, **change):
    bundle = Bundle.open(tiny_bundle("mistral", config=config))
    manifest, cpu = bundle.manifest, "onnxruntime"
    ops = [replace(op, **change) if i == layer else op for i, op in enumerate(manifest.ops_on(cpu))]
    artifacts = {cpu: replace(manifest.artifacts[cpu], ops=tuple(ops))}
    return Bundle(bundle.path, replace(manifest, artifacts=artifacts))


def test_a_right_bundle_passes_every_case_and_its_fp8_error_is_reported():
    report = verify(tiny_bundle("gemma2"))
    *checked, fp8 = report.comparisons
    assert report.passed
    assert {row.case for row in checked} == CASES
    assert "FP8" in fp8.case
    assert fp8.tolerance is None
    assert fp8.error > 100 * max(row.error for row in checked)


@torch.no_grad()
def test_the_oracles_hold_only_the_wanted_logits_of_a_long_sequence():
    tokens, rows = [np.arange(700) * 7 % 250, [5]], [[0, 255, 256, 699], []]
    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint("mistral"))
    expected = model(torch.tensor(tokens[0])[None]).logits[0, rows[0]]
    checkpoint, decoder = (
        resolve(tiny_checkpoint("mistral")).checkpoint,
        resolve(tiny_model("mistral")).decoder(),
    )
    projected = []
    checkpoint.model.lm_head.register_forward_hook(lambda *args: projected.append(args[2].shape[1]))
    for oracle in (
        TransformersOracle(checkpoint, decoder),
        Oracle(decoder),
        PackedRun(pack(decoder, 1024)),
    ):
        long, unwanted = oracle.run([tokens[0].tolist(), tokens[1]], rows)
        np.testing.assert_allclose(long.logits, expected, atol=1e-3)
        assert (long.keys[0].shape[1], len(unwanted.logits)) == (700, 0)
    assert projected == [3, 1, 1]


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("continuous", {}),
        ("concat", {}),
        ("paged", {"kv": KVSpecOptions(1, 6), "max_tokens": 2}),
        ("paged", {"kv": KVSpecOptions(2)}),
        ("concat", {"kv": KVSpecOptions(2)}),
        ("concat", {"kv": KVSpecOptions(4, 40)}),
    ],
)
def test_every_layout_and_narrow_range_can_be_verified(layout, options):
    assert verify(tiny_bundle("mistral", layout=layout, **options), quick=True).passed


@pytest.mark.parametrize("layer", [0, 2, 3])
def test_a_wrong_scale_fails_at_its_layer(layer):
    report = verify(planted(layer, scale=1.05 * 32**-0.5), quick=True)
    assert (failed(report), report.divergent_layer) == (CASES, layer)


@pytest.mark.parametrize("window", [23, 25, None])
def test_a_wrong_window_fails_past_the_window(window):
    report = verify(planted(1, window=window), quick=True)
    assert "past the window" in failed(report)
    assert "ragged prefill" not in failed(report)
    assert report.divergent_layer == 1


@pytest.mark.parametrize("layout", ["paged", "continuous"])
def test_a_wrong_position_fails_at_the_first_layers_keys(monkeypatch, layout):
    right = KVCache.positions.fget
    monkeypatch.setattr(KVCache, "positions", property(lambda cache: right(cache) % 16))
    report = verify(tiny_bundle("mistral", layout=layout), quick=True)
    assert "decode" in failed(report)
    assert report.divergent_layer == 0
    assert "positions" in str(report)


def test_nan_fails():
    class Poisoned(ReferenceAttention):
        def run(self, layer, q, k, v, out):
            super().run(layer, q, k, v, out)
            if len(out) == 1:
                out.fill_(float("nan"))

    assert "decode" in failed(verify(tiny_bundle("mistral"), quick=True, attention=Poisoned))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_tolerance_follows_the_dtype(monkeypatch, tmp_path, dtype):
    double.install(monkeypatch)
    options = {"kv": TINY_KV, "backend": "tensorrt-rtx", "verify": False, "progress": False}
    bundle = build(tiny_model("mistral"), tmp_path / "b", dtype=dtype, **options)
    report = verify(bundle, quick=True, attention=ReferenceAttention)
    exact = verify(tiny_bundle("mistral"), quick=True)
    assert (report.passed, report.dtype) == (True, dtype)
    assert report.comparisons[0].error > exact.comparisons[0].tolerance


def test_a_quick_check_says_which_window_it_did_not_pass():
    bundle = tiny_bundle("mistral", config={"sliding_window": 200})
    assert "window of 200" in str(verify(bundle, quick=True))
    assert "past the window" in {row.case for row in verify(bundle).comparisons}


def test_a_failed_comparison_fails_the_build(tmp_path, monkeypatch):
    monkeypatch.setattr(CpuAttention, "run", lambda self, layer, *tensors: tensors[-1].fill_(1))
    with pytest.raises(ClikartError, match="Layer 0 is the first to diverge"):
        build(tiny_model(), tmp_path / "b", kv=TINY_KV, backend="onnxruntime", progress=False)
    assert not list(tmp_path.iterdir())


def test_the_command_prints_the_table_and_fails(tmp_path):
    wrong = planted(2, scale=0.3)
    copy = shutil.copytree(wrong.path, tmp_path / "planted")
    (copy / "manifest.json").write_text(wrong.manifest.to_json())
    status, out, _ = cli.run("verify", copy)
    assert status == 1
    assert "FAILED" in out
    assert "Layer 2 is the first to diverge" in out


def test_a_source_that_moved_or_changed_is_named(tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    bundle = build(model, tmp_path / "b", kv=TINY_KV, backend="onnxruntime", progress=False)
    moved = model.rename(tmp_path / "moved")
    assert "--source" in cli.refusal("verify", bundle.path)
    assert cli.run("verify", bundle.path, "--source", moved, "--quick").status == 0
    assert "has changed" in str(verify(bundle, tiny_model("mistral"), quick=True))
    assert "other inputs" in cli.refusal("verify", bundle.path, "--source", tiny_model("gpt2"))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 12), st.integers(1, 700), st.integers(0, 300), st.booleans())
def test_a_schedule_stays_within_the_limits(sequences, length, spare_tokens, quick):
    limits = Limits(
        max_sequences=sequences, max_seq_len=length, max_tokens=sequences + spare_tokens
    )
    manifest = replace(Bundle.open(tiny_bundle("mistral")).manifest, limits=limits)
    lengths = {}
    for step in schedule(manifest, quick=quick):
        assert sum(chunk.stop - chunk.start for chunk in step.chunks) <= limits.max_tokens
        for sequence, start, stop in step.chunks:
            assert lengths.get(sequence, 0) == start < stop <= length
            lengths[sequence] = stop
    assert 1 <= len(lengths) <= sequences
    assert lengths[0] >= min(length, 24 + 32)


def test_padded_heads_blame_the_faulty_layer():
    assert verify(planted(2, DEEP | {"head_dim": 20}, scale=0.3), quick=True).divergent_layer == 2
