"""Experts from ONNX files, against onnxruntime's kernels and ONNX's own test cases."""

from importlib import import_module

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from clikart_builder import build
from clikart_builder.graph.edit import make_node, op
from clikart_plugins.ops.experts.params import ExpertsParams, Matrices
from clikart_plugins.ops.experts.reference import plain_experts
from clikart_trt import KVSpecOptions, Runtime
from tests.support import forms

EXPERTS, HIDDEN, INNER = 4, forms.HEADS * forms.DIM, 64
IDS = np.random.default_rng(0).integers(3, forms.VOCAB, (1, 12))
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
SWIGLU |= {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.5}


def scores(parts, x):
    return op.Reshape(op.MatMul(x, parts.weight(HIDDEN, EXPERTS)), [-1, EXPERTS])


def moe(**attributes):
    def layer(parts, x):
        rows = INNER * (2 if "swiglu_fusion" in attributes else 1)
        shapes = (rows, HIDDEN), (rows,), (HIDDEN, INNER), (HIDDEN,)
        weights = [parts.weight(EXPERTS, *shape, std=0.05) for shape in shapes]
        return op.Add(x, op.MoE(x, scores(parts, x), *weights, domain=forms.ORT, k=2, **attributes))

    return layer


def qmoe(bits, block=None, zeros=False, mixing=False):
    def layer(parts, x):
        inputs, points = [x, scores(parts, x)], []
        for n, k in (2 * INNER, HIDDEN), (HIDDEN, INNER):
            grid = (EXPERTS, n, k // block) if block else (EXPERTS, n)
            codes = parts.rng.integers(256, size=(EXPERTS, n, k * bits // 8), dtype=np.uint8)
            inputs += [codes, abs(parts.weight(*grid, std=0.2 / 2**bits)), parts.weight(EXPERTS, n)]
            size = (*grid[:-1], grid[-1] * bits // 8)
            points.append(parts.rng.integers(256, size=size, dtype=np.uint8) if zeros else None)
        inputs += [None] * 3 + [*points, None, op.Sigmoid(scores(parts, x)) if mixing else None]
        sizes = {"k": 2, "expert_weight_bits": bits} | ({"block_size": block} if block else {})
        return op.Add(x, op.QMoE(*inputs, domain=forms.ORT, **sizes, **SWIGLU))

    return layer


def grouped_matmuls(function, quantized=False):
    def product(parts, x, choices, k, n):
        weights = parts.weight(EXPERTS, k, n, std=0.05)
        if quantized:
            codes = parts.rng.integers(-7, 8, weights.shape).astype(ml_dtypes.int4)
            weights = op.DequantizeLinear(codes, weights[:, ::32] / 4, axis=1, block_size=32)
        return op.GroupedMatMul(x, weights, choices, parts.weight(EXPERTS, n))

    def layer(parts, x):
        shares, choices = make_node("TopK", op.Softmax(scores(parts, x)), [2], outputs=2).outputs
        rows = op.Reshape(x, [-1, HIDDEN])
        up, gate = (product(parts, rows, choices, HIDDEN, INNER) for _ in range(2))
        inner = op.Reshape(op.Mul(up, function(gate)), [-1, INNER])
        out = product(parts, inner, op.Reshape(choices, [-1, 1]), INNER, HIDDEN)
        out = op.Mul(op.Reshape(out, [-1, 2, HIDDEN]), op.Unsqueeze(shares, [2]))
        return op.Add(x, op.Reshape(op.ReduceSum(out, [1]), op.Shape(x)))

    return layer


def built(folder, layer, opset=23, **options):
    path = forms.decoder(folder, forms.written_out(), between=layer, opset=opset)
    options = {"backend": "onnxruntime", "progress": False, "kv": KVSpecOptions(2, 31)} | options
    return path, build(path, folder / "out", verify=False, **options)


def assert_logits(bundle, run, inputs):
    feeds = {"a": IDS, "b": np.ones_like(IDS), "c": np.arange(IDS.size)[None]}
    empty = np.zeros((1, forms.KV_HEADS, 0, forms.DIM), np.float32)
    expected = run(None, {each.name: feeds.get(each.name, empty) for each in inputs})[0][0]
    runtime = Runtime.load(bundle)
    got = runtime.step([runtime.cache.add_sequence()], IDS.tolist(), "all")
    np.testing.assert_allclose(got, expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize(
    ("layer", "element"),
    [
        (moe(**SWIGLU), "float"),
        (moe(activation_type="gelu"), "float"),
        (qmoe(4, block=32, zeros=True), "int4"),
        (qmoe(8, mixing=True), "int8"),
    ],
)
def test_onnxruntimes_mixtures(tmp_path, layer, element):
    path, bundle = built(tmp_path, layer)
    assert [(each.up.element, each.down.element) for each in bundle.manifest.ops[1::2]] == [
        (element,) * 2
    ] * 2
    session = onnxruntime.InferenceSession(path)
    assert_logits(bundle, session.run, session.get_inputs())


@pytest.mark.parametrize(
    ("function", "quantized", "ops"), [(op.Gelu, True, 1), (op.Tanh, False, 3)]
)
def test_grouped_products_join_if_the_op_has_their_activation(tmp_path, function, quantized, ops):
    path, bundle = built(tmp_path, grouped_matmuls(function, quantized), opset=29)
    assert [each.kind for each in bundle.manifest.ops] == ["attention", *["experts"] * ops] * 2
    assert bundle.manifest.ops[1].up.element == ("int4" if quantized else "float")
    model = onnx.load(path)
    assert_logits(bundle, ReferenceEvaluator(model).run, model.graph.input)


def test_quantize_reaches_the_experts(tmp_path):
    _, bundle = built(tmp_path, moe(**SWIGLU), quantize="fp8")
    assert {each.element for each in bundle.manifest.ops[-1].matrices.values()} == {"fp8"}


def test_onnxs_own_cases():
    cases = import_module("onnx.backend.test.case.node")
    import_module("onnx.backend.test.case.node.groupedmatmul")
    own = [c for c in cases._NodeTestCases if c.model.graph.node[0].op_type == "GroupedMatMul"]
    assert len(own) >= 4
    for case in own:
        (x, weights, choices, *bias), (expected,) = case.data_sets[0]
        if not any(a.i for a in case.model.graph.node[0].attribute):
            weights = weights.swapaxes(1, 2)
        matrices = Matrices(rows=weights.shape[1], columns=weights.shape[2], bias=bool(bias))
        params = ExpertsParams(experts=len(weights), top_k=choices.shape[1], up=matrices)
        tensors = [torch.tensor(array.astype(np.float32)) for array in (x, weights, *bias)]
        named = dict(zip(("up.values", "up.bias"), tensors[1:], strict=False))
        got = plain_experts(params, tensors[0], torch.tensor(choices), weights=named)
        np.testing.assert_allclose(got, expected.astype(np.float32), rtol=1e-2, atol=1e-6)
