"""What keeps a build's memory and disk small, at sizes where the limits are lowered to match."""

import re
import shutil
import tracemalloc
from collections import namedtuple

import numpy as np
import onnx_ir as ir
import pytest
import torch
from transformers import AutoModelForCausalLM

from clikart_builder import build
from clikart_builder.footprint import footprint_of
from clikart_builder.graph.edit import FLOAT, constant, derived, op
from clikart_builder.graph.evaluate import Evaluator
from clikart_builder.graph.weights import Retyped, Transposed
from clikart_builder.options import BuildOptions
from clikart_builder.sources.find import resolve
from clikart_builder.verification import verify
from clikart_trt import ClikartError, Runtime
from tests.support.models import TINY_KV, tiny_checkpoint

CPU = {"kv": TINY_KV, "backend": "onnxruntime"}


def test_a_graph_is_run_a_few_weights_at_a_time(monkeypatch):
    monkeypatch.setattr("clikart_builder.graph.evaluate.SEGMENT_BYTES", 1 << 20)

    def weight(seed):  # By columns, as NumPy leaves a quantized weight's regrouped scales.
        return np.random.default_rng(seed).standard_normal((512, 512), np.float32).T / 23

    x = y = ir.val("x", FLOAT)
    expected = given = weight(99)[:3]
    for seed in range(16):
        y = op.Add(op.MatMul(y, derived(lambda s=seed: weight(s), FLOAT, (512, 512))), x)
        expected = expected @ weight(seed) + given
    evaluate = Evaluator([x], [y], {"": 23})
    tracemalloc.start()
    got, peak = evaluate({x: given})[y], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(got, expected, atol=1e-4)
    assert peak < 4 * weight(0).nbytes


@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_in_blocks_rounds_its_weight_as_a_whole_one_would(transposed, monkeypatch):
    monkeypatch.setattr("clikart_builder.graph.stored.BLOCK", 7000)
    rng = np.random.default_rng(0)
    weight, given = (rng.standard_normal(shape, np.float32) for shape in ((90, 301), (2, 3, 90)))
    stored = Transposed(ir.Tensor(weight.T.copy())) if transposed else ir.Tensor(weight)
    x = ir.val("x", FLOAT)
    y = op.MatMul(x, constant(Retyped(Retyped(stored, ir.DataType.BFLOAT16), FLOAT)))
    expected = given @ torch.from_numpy(weight).bfloat16().float().numpy()
    np.testing.assert_allclose(Evaluator([x], [y], {"": 23})({x: given})[y], expected, atol=1e-4)


@pytest.mark.parametrize(("dtype", "tied"), [(torch.bfloat16, True), (torch.float16, False)])
def test_the_cpu_graph_is_as_large_as_its_source(dtype, tied, tmp_path, monkeypatch):
    for name in ("graph.stored.BLOCK", "graph.stored.WRITTEN_BLOCK", "sources.weightless.BLOCK"):
        monkeypatch.setattr(f"clikart_builder.{name}", 50_000)
    base = tiny_checkpoint(vocab_size=2000, tie_word_embeddings=tied)
    (model := AutoModelForCausalLM.from_pretrained(base, dtype=dtype)).save_pretrained(
        tmp_path / "m"
    )
    bundle = build(tmp_path / "m", tmp_path / "bundle", progress=False, **CPU)
    weights = sum(file.stat().st_size for file in bundle.path.glob("onnxruntime/*.data"))
    assert weights == pytest.approx(2 * model.num_parameters(), rel=0.05)

    with monkeypatch.context() as patch:
        patch.setattr("clikart_builder.verification.compare.MOST_LOADED_BYTES", 0)
        patch.delattr("clikart_trt.backends.onnxruntime._copied")
        assert verify(bundle, quick=True).passed

    runtimes, ids = [Runtime.load(bundle)], [5, 1999, 7, 8, 9]
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(tmp_path / "no room here"))
        runtimes.append(Runtime.load(bundle, check=False))
    monkeypatch.setattr("clikart_trt.backends.onnxruntime.JOINED_BYTES", 0)
    monkeypatch.delattr("clikart_trt.backends.onnxruntime._joined")
    runtimes.append(Runtime.load(bundle))
    for file in bundle.path.glob("onnxruntime/*.data"):
        with file.open("r+b") as stream:
            stream.write(bytes(file.stat().st_size))
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "m", dtype=torch.float32)
    for runtime in runtimes:  # From the third on, the steps reuse their tensors.
        sequence = runtime.cache.add_sequence()
        got = torch.cat([runtime.step([sequence], [[token]]) for token in ids])
        torch.testing.assert_close(got, model(torch.tensor([ids])).logits[0], atol=1e-3, rtol=0)


def test_a_disk_that_is_too_small_stops_the_build_before_the_export(tmp_path, monkeypatch, capsys):
    size = (tiny_checkpoint() / "model.safetensors").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(size // 2))
    monkeypatch.delattr("clikart_builder.sources.find.exported")
    with pytest.raises(ClikartError, match=rf"needs about {size / 1e6:.1f} MB in .*Free some"):
        build(tiny_checkpoint(), tmp_path / "bundle", **CPU)
    assert "of memory and" in capsys.readouterr().err
    assert not (tmp_path / "bundle").exists()


def test_the_estimates_count_a_tied_embedding_once_for_each_plan(tmp_path, capsys):
    base = tiny_checkpoint(vocab_size=2000, tie_word_embeddings=True)
    values = AutoModelForCausalLM.from_pretrained(base).num_parameters() + 2000 * 128
    build(base, tmp_path / "bundle", verify=False, **CPU)
    said = re.search(r"a GPU needs (\S+) MB", capsys.readouterr().err)
    assert float(said[1]) == pytest.approx(2 * values / 1e6, abs=0.06)
    assert footprint_of(resolve(base)).disk(BuildOptions(), ["tensorrt"]) == 2 * 2 * values


def test_a_log_shows_how_far_each_long_stage_is(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("clikart_builder.progress._LOG_SECONDS", 0)
    build(tiny_checkpoint(intermediate_size=640), tmp_path / "bundle", **CPU)
    log = capsys.readouterr().err.splitlines()
    for stage in ("Run the source", "Check the rewrite", "Write the CPU graph", "Compare"):
        assert len({line for line in log if line.startswith(stage)}) > 3
