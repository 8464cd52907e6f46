"""Mixtures of experts from checkpoints, against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from clikart_builder import build
from clikart_builder.layouts import concat
from clikart_plugins.ops.experts.kernel import KernelExperts
from clikart_trt import ClikartError, KVSpecOptions, Runtime, specs
from clikart_trt.backends import host
from tests.support import double
from tests.support.double import memory
from tests.support.models import tiny_checkpoint

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KV = KVSpecOptions(batch=2, past_len_opt=8, past_len_max=31)
SMALL = {"num_hidden_layers": 2, "intermediate_size": 32, "num_experts_per_tok": 2}
QWEN = SMALL | {
    "num_experts": 4,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
TOKENS = [5, 9, 200, 31, 77, 8, 140, 33, 21, 250, 19, 4]


def logits_of(checkpoint):
    model = AutoModelForCausalLM.from_pretrained(checkpoint, attn_implementation="eager")
    return model(torch.tensor([TOKENS])).logits[0].detach()


def stepped(runtime):
    """A prefill with all its logits, and then decodes."""
    handle = runtime.cache.add_sequence()
    chunks = [TOKENS[:9], *([token] for token in TOKENS[9:])]
    return torch.cat([runtime.step([handle], [chunk], "all").cpu() for chunk in chunks])


@pytest.mark.parametrize(("family", "config"), [("qwen2_moe", QWEN), ("gpt_oss", SMALL)])
def test_a_layer_of_experts_is_one_op_with_its_weights_stored_once(tmp_path, family, config):
    checkpoint = tiny_checkpoint(family, **config)
    bundle = build(checkpoint, tmp_path / "out", kv=KV, backend=host.CPU, progress=False)
    assert [op.kind for op in bundle.manifest.ops] == ["attention", "experts"] * 2
    assert not bundle.manifest.ops[1].input_per_choice
    torch.testing.assert_close(
        stepped(Runtime.load(bundle)), logits_of(checkpoint), atol=1e-4, rtol=0
    )
    stored = sum(r.size for name, r in bundle.manifest.files.items() if name.startswith("weights/"))
    assert 1 <= stored / (2 * 4 * 3 * 32 * 128 * 4) < 1.03


@pytest.mark.parametrize(
    "backend",
    [host.TENSORRT, host.RTX, pytest.param(host.TENSORRT, marks=pytest.mark.gpu, id="gpu")],
)
def test_captured_on_the_double(tmp_path, monkeypatch, backend):
    """On a GPU, the double's dense layers run on the host, which no graph can capture."""
    double.install(monkeypatch, DEVICE)
    if DEVICE == "cpu":
        memory.imitate_capture(monkeypatch)
    checkpoint = tiny_checkpoint("qwen2_moe", **QWEN)
    bundle = build(
        checkpoint, tmp_path / "out", kv=KV, backend=backend, progress=False, verify=False
    )
    runtime = Runtime.load(bundle, check=DEVICE == "cuda", cuda_graphs=DEVICE == "cpu")
    expected = logits_of(checkpoint)
    for _ in range(2):  # The second time, each step is a replay.
        assert (stepped(runtime) - expected).abs().max() < 0.01 * expected.abs().max()


def test_the_last_experts_take_the_wanted_rows_in_turns(tmp_path, monkeypatch):
    double.install(monkeypatch, DEVICE)
    monkeypatch.setattr(specs, "HEAD_ROWS", 4)
    checkpoint, options = tiny_checkpoint("qwen2_moe", **QWEN), {"progress": False, "verify": False}
    bundle = build(checkpoint, tmp_path / "out", kv=KV, backend=host.RTX, **options)
    runtime, rows, real = (
        Runtime.load(bundle, check=False, cuda_graphs=False),
        [],
        KernelExperts.run,
    )

    def run(self, layer, x, *others):
        rows.extend([len(x)] * layer)
        real(self, layer, x, *others)

    monkeypatch.setattr(KernelExperts, "run", run)
    expected = logits_of(checkpoint)
    assert (stepped(runtime) - expected).abs().max() < 0.01 * expected.abs().max()
    assert rows == [4, 4, 4, 1, 1, 1]


def test_the_concat_layout_takes_small_experts_and_refuses_large_ones(tmp_path, monkeypatch):
    checkpoint = tiny_checkpoint("qwen2_moe", **QWEN)
    options = {"kv": KV, "layout": "concat", "backend": host.CPU, "progress": False}
    runtime = Runtime.load(build(checkpoint, tmp_path / "out", **options))
    torch.testing.assert_close(stepped(runtime), logits_of(checkpoint), atol=1e-4, rtol=0)
    monkeypatch.setattr(concat, "_MOST_GATHERED_BYTES", 1 << 16)
    with pytest.raises(ClikartError, match="copies the weights of each token's experts"):
        build(checkpoint, tmp_path / "other", **options)
