"""An op that is not attention goes through the rewrite, the pieces, precision and the plugin."""

from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch
from transformers import AutoModelForCausalLM

from clikart_builder import build
from clikart_builder.graph.edit import op, operand
from clikart_builder.layouts.packed import pack
from clikart_builder.layouts.packed.match import Match
from clikart_plugins.ops import OP_TYPES, AttentionParams
from clikart_plugins.ops.base import Op, states_of
from clikart_plugins.ops.executors import IMPLEMENTATIONS, Implementation
from clikart_plugins.tensorrt.inputs import index_inputs
from clikart_plugins.tensorrt.plugin import register
from clikart_trt import KVSpecOptions, Runtime
from tests.support import double
from tests.support.double import memory
from tests.support.models import tiny_checkpoint, tiny_model


@dataclass(frozen=True, kw_only=True)
class Sigmoid(Op):
    kind: str = "sigmoid"
    width: int

    op_type: ClassVar = "TestSigmoid"
    inputs: ClassVar = ("x",)
    outputs: ClassVar = ("y",)
    attributes: ClassVar = {"width": "int32"}


class SigmoidExecutor:
    def __init__(self, ops, pools, *, dtype, max_tokens):
        self.ops, self.dtype = ops, dtype

    def plan(self, step):
        pass

    def run(self, layer, x, y):
        y.copy_(x.sigmoid())

    def enqueue(self, layer, tokens, x, y, indices, stream):
        shape = (tokens, self.ops[layer].width)
        self.run(layer, *(memory.tensor_at(at, shape, self.dtype, "cpu") for at in (x, y)))


def match_sigmoid(survey, max_seq_len):
    matches = []
    for node in survey.model.graph:
        if node.op_type == "Sigmoid":
            shape = survey.open_shape(node.outputs[0])
            flat = op.Reshape(operand(node, 0), [-1, shape[-1]])
            restore = lambda y, shape=shape: op.Reshape(y, shape)  # noqa: E731
            matches.append(Match(Sigmoid(width=shape[-1]), [flat], node.outputs[0], restore))
    return matches


@pytest.mark.parametrize(
    ("backend", "piecewise", "tolerance"),
    [("onnxruntime", False, 1e-4), ("tensorrt", False, 0.05), ("tensorrt", True, 0.05)],
)
def test_it_runs_between_the_dense_graphs(tmp_path, monkeypatch, backend, piecewise, tolerance):
    double.install(monkeypatch)
    both = Implementation(lambda params, x: x.sigmoid(), SigmoidExecutor, SigmoidExecutor)
    monkeypatch.setitem(IMPLEMENTATIONS, Sigmoid, both)
    monkeypatch.setitem(OP_TYPES, Sigmoid.op_type, Sigmoid)
    monkeypatch.setattr(pack, "MATCHERS", (*pack.MATCHERS, match_sigmoid))
    register(double.module("tensorrt", True))
    options = {"kv": KVSpecOptions(2, 31), "piecewise": piecewise, "progress": False}
    bundle = build(tiny_model(), tmp_path / "bundle", backend=backend, **options)
    assert [each.kind for each in bundle.manifest.ops] == ["attention", "sigmoid"] * 2

    runtime, tokens = Runtime.load(bundle), [5, 9, 200, 31, 77]
    handle = runtime.cache.add_sequence()
    got = torch.cat([runtime.step([handle], [part], "all") for part in (tokens[:4], tokens[4:])])
    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint())
    wanted = model(torch.tensor([tokens])).logits[0].detach()
    torch.testing.assert_close(got, wanted, atol=tolerance, rtol=0)


def test_a_state_names_its_writer_and_its_readers():
    class Reader(Sigmoid):
        def state(self, layout):
            return 2

    full, local = (
        AttentionParams(heads=2, kv_heads=1, head_dim=8, scale=1.0, window=w) for w in (None, 4)
    )
    ops = [full, Sigmoid(width=8), local, Reader(width=8)]
    assert [(s.writer, s.readers) for s in states_of(ops, "paged")] == [(0, (0,)), (2, (2, 3))]
    tables = {index: own[-1].name for index, own in index_inputs(ops, "paged").items()}
    assert tables == {0: "kvcache_start", 2: "kvcache_start.1", 3: "kvcache_start.1"}
