"""The 16-bit graphs, with their rounding reproduced on the CPU."""

import re

import numpy as np
import onnx_ir as ir
import pytest
import torch
from transformers import AutoTokenizer

from clikart_builder.decoder.oracle import Oracle
from clikart_builder.graph.edit import FLOAT, derived, extract, op
from clikart_builder.graph.files import write_model
from clikart_builder.graph.weights import Retyped
from clikart_builder.layouts.analysis import analyze
from clikart_builder.layouts.packed.pack import Packed
from clikart_builder.layouts.packed.run import PackedRun
from clikart_builder.options import BuildOptions
from clikart_builder.precision.calibrate import calibrate
from clikart_builder.precision.convert import BFLOAT16, FLOAT16, convert, sum_in_float32
from clikart_builder.precision.rounding import with_rounding
from clikart_builder.precision.samples import sample_sequences
from clikart_builder.sources.find import resolve
from clikart_builder.targets.plans import build_plans
from clikart_plugins.ops.attention.params import AttentionParams
from clikart_trt import ClikartError, KVSpecOptions
from clikart_trt.specs import Profile
from tests.builder.test_lowering import run
from tests.support import forms
from tests.support.models import SMOLLM2, tiny_model

KV = KVSpecOptions(2, 127)
FLOAT32_SUMS = b"2"


def ranges_of(analysis):
    tokens = sample_sequences(None, analysis.signature.vocab, [], analysis.limits.max_seq_len)
    return calibrate(analysis, tokens, Oracle(analysis.decoder).run(tokens)).ranges


class Subject:
    def __init__(self, model):
        analysis = analyze(resolve(model), BuildOptions(kv=KV))
        self.packed = Packed(analysis.model, analysis.ops)
        self.ranges = ranges_of(analysis)

    def convert(self, dtype):
        return convert(self.packed.model, self.ranges, dtype, "input_ids")

    def logits(self, tokens, dtype=None):
        model = with_rounding(self.convert(dtype).model) if dtype else self.packed.model
        return PackedRun(Packed(model, self.packed.ops)).run([tokens])[0].logits


def types_of(model, *op_types):
    return {node.outputs[0].dtype for node in model.graph if node.op_type in op_types}


def test_only_products_and_attention_are_narrowed():
    converted = Subject(tiny_model()).convert("auto")
    assert (converted.dtype, converted.attention_dtype) == ("float16", "float16")
    assert types_of(converted.model, AttentionParams.op_type) == {FLOAT16}
    assert types_of(converted.model, "ReduceMean", "Sqrt", "Cos", "Sin") == {FLOAT}
    weights = [v.const_value for v in converted.model.graph.initializers.values()]
    assert {tensor.dtype for tensor in weights if tensor.size > 1000} == {FLOAT16}
    assert converted.model.graph.outputs[0].dtype == FLOAT


def test_float32_narrows_attention_alone():
    converted = Subject(tiny_model()).convert("float32")
    assert (converted.dtype, converted.attention_dtype) == ("float32", "float16")
    assert types_of(converted.model, "MatMul") == {FLOAT}


def test_a_product_beyond_float16_takes_bfloat16(tmp_path):
    def spike(parts, x):
        identity = np.eye(128, dtype=np.float32)
        return op.Mul(op.MatMul(x, 5e4 * identity), 2e-5)

    subject = Subject(forms.decoder(tmp_path, forms.standard_with_past, between=spike))
    assert types_of(subject.convert("auto").model, "MatMul") == {FLOAT16, BFLOAT16}
    tokens = list(range(40))
    np.testing.assert_allclose(subject.logits(tokens, "auto"), subject.logits(tokens), atol=0.2)
    with pytest.raises(ClikartError, match="beyond float16"):
        subject.convert("float16")


def test_smollm2_keeps_its_tokens_in_the_default_precision():
    subject = Subject(SMOLLM2)
    assert max(subject.ranges.values()) > 20_000
    text = "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\nThe sky is"
    tokens = AutoTokenizer.from_pretrained(SMOLLM2).encode(text)
    exact, rounded = subject.logits(tokens), subject.logits(tokens, "auto")
    assert (rounded.argmax(-1) == exact.argmax(-1)).all()
    assert abs(rounded - exact).max() < 0.01 * abs(exact).max()


def test_a_16_bit_source_is_widened(tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    path = forms.decoder(tmp_path, forms.group_query(rotary=32))
    half = convert_float_to_float16(ir.to_proto(ir.external_data.load_to_model(ir.load(path))))
    ir.save(ir.from_proto(half), tmp_path / "half.onnx")
    tokens = list(range(40))
    widened, exact = (Subject(file).logits(tokens) for file in (tmp_path / "half.onnx", path))
    assert 0 < abs(widened - exact).max() < 0.05


def accumulation_types(plans):
    """A TensorRT-RTX plan holds its products as text."""
    return {n for plan in plans for n in re.findall(rb"accumulation_type=(\d+)", plan.read_bytes())}


def halves(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float16)


def half(value):
    value.dtype = FLOAT16
    return value


def attention(x):
    heads = op.Reshape(x, [1, -1, 2, 64])
    q, k = (op.Transpose(heads, perm=perm) for perm in ([0, 2, 1, 3], [0, 2, 3, 1]))
    weights = op.Cast(op.Softmax(op.Cast(half(op.MatMul(q, k)), to=FLOAT)), to=FLOAT16)
    return op.MatMul(op.Reshape(half(op.MatMul(weights, q)), [-1, 128]), halves(128, 128))


def int4_product(x):
    stored = np.random.default_rng(0).integers(-8, 8, (128, 128)).astype(ir.DataType.INT4.numpy())
    scales = abs(halves(2, 128))
    weights = op.DequantizeLinear(ir.Tensor(stored), scales, axis=0, block_size=64)
    return op.Add(half(op.MatMul(x, weights)), x)


PRODUCTS = {
    "one input twice": lambda x: op.Mul(
        *(half(op.MatMul(x, halves(128, 128) * scale)) for scale in (0.1, 0.2))
    ),
    "gemm": lambda x: op.Gemm(x, halves(128, 128), halves(128), transB=1, alpha=0.5, beta=2.0),
    "einsum": lambda x: op.Einsum(x, halves(128, 128), equation="ti,oi->to"),
    "attention": attention,
    "int4": int4_product,
}


def product_model(name):
    x = ir.val("x", FLOAT16, ["tokens", 128])
    y = half(PRODUCTS[name](x))
    y.name, y.shape = "y", x.shape
    return extract([x], [y], {"": 23})


@pytest.mark.rtx
@pytest.mark.parametrize("name", PRODUCTS)
def test_tensorrt_rtx_sums_in_float32_at_no_cost(tmp_path, name):
    model, costs, types = product_model(name), [], []
    profile = Profile("prefill", {"tokens": (1, 8, 64)}, {})
    for form in (model, sum_in_float32(model)):
        graphs = [write_model(form, tmp_path / "graph.onnx")]
        (file,) = build_plans(graphs, [profile], "tensorrt-rtx", tmp_path, on_plan=costs.append)
        types.append(accumulation_types([tmp_path / file]))
    assert types == [{b"0"}, {FLOAT32_SUMS}]
    assert costs[1].kernels == costs[0].kernels
    assert costs[1].weight_bytes <= costs[0].weight_bytes


@pytest.mark.parametrize("name", PRODUCTS)
def test_float32_sums_keep_the_product(name):
    model, x = product_model(name), halves(5, 128).astype(np.float32)
    plain, summed = (run(with_rounding(form), x) for form in (model, sum_in_float32(model)))
    np.testing.assert_allclose(summed, plain, atol=abs(plain).max() * 2**-10)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
class TestRounding:
    @staticmethod
    def rounded(array, dtype):
        return torch.as_tensor(array).to(getattr(torch, dtype.name.lower())).float().numpy()

    @staticmethod
    def model(compute, dtype, given=FLOAT):
        x = ir.val("x", given, ["tokens", 256])
        y = compute(x)
        y.name, y.dtype = "y", dtype
        return with_rounding(extract([x], [y], {"": 23}))

    def test_a_pair_of_casts_rounds_as_torch_does(self, dtype):
        bits = np.random.default_rng(0).integers(0, 0x7F00_0000, (64, 256), np.uint32)
        bits[:16] &= 0xFFFF_8000  # ties of bfloat16
        bits[16:32] &= 0xFFFF_F000  # and of float16
        bits[::2] |= 0x8000_0000
        x = bits.view(np.float32)
        model = self.model(lambda x: op.Cast(op.Cast(x, to=dtype), to=FLOAT), FLOAT)
        np.testing.assert_array_equal(run(model, x), self.rounded(x, dtype))

    def test_inputs_and_values_of_no_declared_type_are_rounded(self, dtype):
        x = np.random.default_rng(0).normal(size=(8, 256)).astype(np.float32)
        model = self.model(lambda x: op.Add(op.Mul(x, x), x), dtype, given=dtype)
        narrow = torch.from_numpy(x).to(getattr(torch, dtype.name.lower()))
        np.testing.assert_array_equal(run(model, x), (narrow * narrow + narrow).float())

    def test_weights_are_rounded_and_read_only_in_a_run(self, dtype):
        exact, reads = np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32), []
        weight = Retyped(derived(lambda: reads.append(1) or exact, FLOAT, exact.shape), dtype)
        model = self.model(lambda x: op.MatMul(op.Cast(x, to=dtype), weight), dtype)
        assert not reads
        rows = np.eye(256, dtype=np.float32)
        np.testing.assert_array_equal(run(model, rows), self.rounded(exact, dtype))

    def test_dequantized_weights_are_rounded_before_the_product(self, dtype):
        random = np.random.default_rng(0)
        stored, scales = random.integers(-8, 8, (256, 4)), random.uniform(0.1, 1, (4, 4))
        scales = self.rounded(scales, dtype)
        weights = op.DequantizeLinear(
            ir.Tensor(stored.astype(ir.DataType.INT4.numpy())),
            ir.Tensor(scales.astype(dtype.numpy())),
            axis=0,
            block_size=64,
        )
        model = self.model(lambda x: op.MatMul(x, op.Cast(weights, to=FLOAT)), FLOAT)
        wanted = self.rounded(stored * scales.repeat(64, axis=0), dtype)
        np.testing.assert_array_equal(run(model, np.eye(256, dtype=np.float32)), wanted)

    def test_a_concat_graph_keeps_its_names_and_rounds_its_cache(self, dtype):
        analysis = analyze(resolve(tiny_model()), BuildOptions(kv=KV, layout="concat"))
        signature, tokens = analysis.signature, list(range(20))
        cache = [name for tensor in signature.kv for name in (tensor.name, tensor.present)]
        ranges = ranges_of(analysis)
        converted = convert(analysis.model, ranges, dtype.name.lower(), "input_ids", cache)
        model = with_rounding(sum_in_float32(converted.model))
        answer, exact = (
            Oracle(analysis.decoder, m).run([tokens])[0] for m in (model, analysis.model)
        )
        for keys in (*answer.keys, *answer.values):
            np.testing.assert_array_equal(keys, self.rounded(keys, dtype))
        assert 0 < abs(answer.logits - exact.logits).max() < (0.03 if dtype == FLOAT16 else 0.3)
