"""The export's hook knows each way of holding experts, and takes none that it cannot prove."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

from clikart_builder import build
from clikart_builder.sources.hooks.experts.hook import Experts
from clikart_trt import KVSpecOptions, Runtime
from tests.support.models import tiny_checkpoint


class Network(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.w1, self.w3 = nn.Linear(width, 32), nn.Linear(width, 32)
        self.w2 = nn.Linear(32, width)

    def forward(self, x):
        return self.w2(nn.functional.silu(self.w1(x)) * self.w3(x))


class Loop(nn.Module):
    """As models were written before transformers 5."""

    sharpness = 1

    def __init__(self, config):
        super().__init__()
        self.top_k, self.gate = 2, nn.Linear(config.hidden_size, 4, bias=False)
        self.experts = nn.ModuleList(Network(config.hidden_size) for _ in range(4))

    def forward(self, hidden_states):
        x = hidden_states.flatten(0, 1)
        shares, choices = (self.sharpness * self.gate(x)).softmax(-1).topk(self.top_k)
        shares, out = shares / shares.sum(-1, keepdim=True), torch.zeros_like(x)
        for index in choices.unique().tolist():
            tokens, places = torch.where(choices == index)
            out.index_add_(0, tokens, self.experts[index](x[tokens]) * shares[tokens, places, None])
        return out.view_as(hidden_states)


def test_a_loop_over_a_list_of_experts(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "LlamaMLP", Loop)
    checkpoint = tiny_checkpoint("llama", experts="listed")
    bundle = build(
        checkpoint, tmp_path, kv=KVSpecOptions(1, 15), backend="onnxruntime", progress=False
    )
    assert [(op.gating, op.up.bias) for op in bundle.manifest.ops[1::2]] == [("apart", True)] * 2
    runtime, tokens = Runtime.load(bundle), [[5, 9, 200, 31, 77, 8]]
    expected = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)(torch.tensor(tokens))
    got = runtime.step([runtime.cache.add_sequence()], tokens, "all")
    torch.testing.assert_close(got, expected.logits[0].detach(), atol=1e-4, rtol=0)


def test_a_guess_that_differs_from_the_module_is_dropped():
    module = Loop(transformers.LlamaConfig(hidden_size=32))
    assert Experts(module).forward_of("", module) is not None
    module.sharpness = 2
    assert Experts(module).forward_of("", module) is None


def modules():
    from transformers.models.dbrx import modeling_dbrx as dbrx
    from transformers.models.jetmoe import modeling_jetmoe as jetmoe
    from transformers.models.llama4 import modeling_llama4 as llama4

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_local_experts": 4}
    flat = SimpleNamespace(hidden_size=32, ffn_hidden_size=48, moe_num_experts=4, ffn_act_fn={})
    return {
        "dbrx": lambda: dbrx.DbrxExperts(flat),
        "jetmoe": lambda: jetmoe.JetMoeMoE(transformers.JetMoeConfig(**sizes)),
        "llama4": lambda: llama4.Llama4TextMoe(transformers.Llama4TextConfig(**sizes)),
    }


@pytest.mark.parametrize("family", ["dbrx", "jetmoe", "llama4"])
def test_modules_outside_transformers_interface(family):
    module = modules()[family]()
    assert Experts(module).forward_of("", module) is not None
