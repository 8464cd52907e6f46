"""The generation benchmark at toy size, so that it cannot rot."""

import json
import math
import subprocess
import sys

import torch

from benchmarks import generation
from clikart_plugins.ops.attention.reference import ReferenceAttention
from tests.gpu_check import ROOT


def test_a_toy_run_on_a_bare_host_checks_and_times_every_contender(tmp_path, bare_host):
    out = tmp_path / "generation.json"
    command = [sys.executable, "-m", "benchmarks.generation", "--toy", "--out", out]
    printed = subprocess.check_output(command, cwd=ROOT, env=bare_host, text=True)

    found = json.loads(out.read_text())
    assert found["gpu"].startswith("none")
    assert found["not_checked"] == []
    for batch in ("1", "3"):
        ours, *peers = found["tokens_per_second"][batch].values()
        assert len(peers) == 2 and math.isclose(found["ratios"][batch], ours / max(peers))
    assert "batch 3, tokens/s: ours" in printed


def test_wrong_attention_and_late_peers_get_no_figure(tmp_path, monkeypatch):
    def run(self, layer, q, k, v, out, real=ReferenceAttention.run):
        real(self, layer, q, k.roll(1, dims=1), v, out)

    monkeypatch.setattr(ReferenceAttention, "run", run)
    found = generation.run(generation.TOY, "cpu", tmp_path / "out.json", deadline=0)
    assert found["tokens_per_second"] == {1: {}, 3: {}}
    assert ["wrong" in gap for gap in found["not_checked"]] == [True] * 2 + [False] * 4


def test_the_model_has_the_size_of_llama_3_2_1b():
    model = generation.random_model(generation.LLAMA_3_2_1B, "meta")
    assert (model.num_parameters(), model.dtype) == (1_235_814_400, torch.bfloat16)
