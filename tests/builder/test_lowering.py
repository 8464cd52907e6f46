"""Each lowered operator equals onnxruntime's own."""

import numpy as np
import onnx_ir as ir
import pytest

from clikart_builder.decoder.lowering import lower
from clikart_builder.decoder.normalize import upgrade_opset
from clikart_builder.graph.edit import FLOAT, constant, extract, make_node, op, tidy
from clikart_builder.graph.evaluate import Evaluator
from tests.builder.test_forms import assert_logits, built, source_logits
from tests.support import forms
from tests.support.forms import ORT

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def octets(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def nbits(x, *, k=64, n=8, bits=4, zeros=None, bias=None, scale=1.0):
    blocks = -(-k // 32)
    weights, scales = octets(n, blocks, 4 * bits), scale * floats(n * blocks)
    sizes = {"K": k, "N": n, "bits": bits, "block_size": 32}
    return op.MatMulNBits(x, weights, scales, zeros, None, bias, domain=ORT, **sizes)


def skip_norm(name, *weights):
    def form(x):
        node = make_node(name, x, floats(2, 3, 64), *weights, outputs=4, domain=ORT, epsilon=1e-5)
        return op.Mul(node.outputs[0], node.outputs[3])

    return form


def quantized_rows(*zeros):
    table = op.Reshape(octets(5, 2, 16), [5, 32])
    rows = np.array([[0, 4, 2]])
    sizes = {"block_size": 32, "bits": 4}
    return op.GatherBlockQuantized(table, rows, floats(5, 2), *zeros, domain=ORT, **sizes)


def cross_attention(x):
    return op.MultiHeadAttention(x, *floats(2, 2, 2, 5, 32), domain=ORT, num_heads=2)


CASES = {
    "rms": lambda x: op.SimplifiedLayerNormalization(x, floats(64), epsilon=0.1),
    "skip-rms": skip_norm("SkipSimplifiedLayerNormalization", *floats(2, 64)),
    "skip-norm": skip_norm("SkipLayerNormalization", *floats(3, 64)),
    "gelu": lambda x: op.Gelu(x, domain=ORT),
    "fast-gelu": lambda x: op.FastGelu(x, floats(64), domain=ORT),
    "bias-gelu": lambda x: op.BiasGelu(x, floats(64), domain=ORT),
    "quick-gelu": lambda x: op.QuickGelu(x, domain=ORT),
    "fused-matmul": lambda x: op.FusedMatMul(x, x, domain=ORT, transB=1, alpha=0.5),
    "rotary-from-an-offset": lambda x: op.RotaryEmbedding(x, [4], *floats(2, 9, 16), domain=ORT),
    "cross-attention": cross_attention,
    "int4": nbits,
    "int4-zero-points-and-bias": lambda x: nbits(x, zeros=octets(8), bias=floats(8)),
    "int4-ragged-last-block": lambda x: nbits(op.Slice(x, [0], [40], [2]), k=40, zeros=octets(8)),
    "int8": lambda x: nbits(x, bits=8, zeros=octets(16), scale=0.05),
    "int4-embedding": lambda x: op.Add(x, quantized_rows()),
    "int4-embedding-zero-points": lambda x: op.Add(x, quantized_rows(octets(5, 1))),
    "opset-11": lambda x: op.ReduceMean(op.Unsqueeze(x, axes=[0]), axes=[2]),
}


def run(model, array):
    (x,), (y,) = model.graph.inputs, model.graph.outputs
    return Evaluator([x], [y], model.opset_imports)({x: array})[y]


@pytest.mark.parametrize("case", CASES)
def test_lowered_equals_original(case):
    x = ir.val("x", FLOAT, ["batch", "new", 64])
    y = CASES[case](x)
    y.dtype = FLOAT
    original = extract([x], [y], {"": 11 if case == "opset-11" else 18})
    lowered = tidy(original)
    upgrade_opset(lowered)
    lowered = lower(lowered)
    assert {node.domain for node in lowered.graph} == {""}
    array = floats(2, 3, 64)
    np.testing.assert_allclose(run(lowered, array), run(original, array), atol=2e-4, rtol=1e-4)


def with_int4_layers(folder, width=512):
    def layer(parts, x):
        wide = nbits(x, k=128, n=width, zeros=octets(width * 2), scale=0.02)
        return op.Add(x, nbits(op.Tanh(wide), k=width, n=128, scale=0.002))

    return forms.decoder(folder, forms.group_query(rotary=32), between=layer)


def test_an_int4_decoder_runs_on_the_cpu(tmp_path):
    path = with_int4_layers(tmp_path)
    assert_logits(built(path, tmp_path), source_logits(path))


@pytest.mark.rtx
def test_int4_weights_stay_int4_in_the_engine(tmp_path):
    def size(width):
        bundle = built(with_int4_layers(tmp_path, width), tmp_path, backend="tensorrt-rtx")
        return sum(plan.stat().st_size for plan in bundle.path.rglob("*.plan"))

    added_weights = 4 * 128 * (16384 - 4096)
    assert size(16384) - size(4096) < added_weights  # bytes; in 16 bits each weight would take 2


def test_norms_inside_group_query_attention(tmp_path):
    """onnxruntime cannot run that form on the CPU, so it is compared with norms outside the op."""
    weights = floats(2, forms.DIM)

    def outside(parts, q, k, v, *past):
        q, k = (
            forms.flat(op.RMSNormalization(forms.heads(x), weight, epsilon=1e-6))
            for x, weight in zip((q, k), weights, strict=True)
        )
        return forms.group_query(rotary=32)(parts, q, k, v, *past)

    def inside(*inputs):
        outputs = forms.group_query(rotary=32)(*inputs)
        node = outputs[0].producer()
        node.resize_inputs(16)
        for slot, weight in zip((14, 15), weights, strict=True):
            node.replace_input_with(slot, constant(weight))
        return outputs

    bundle = built(forms.decoder(tmp_path / "inside", inside), tmp_path)
    assert_logits(bundle, source_logits(forms.decoder(tmp_path / "outside", outside)))
