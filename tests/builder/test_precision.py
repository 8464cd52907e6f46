"""The 16-bit graphs, with their rounding reproduced on the CPU."""

import numpy as np
import onnx_ir as ir
import pytest
from transformers import AutoTokenizer

from clikart_builder.decoder.normalize import widen
from clikart_builder.graph.edit import FLOAT, op, replace, tidy
from clikart_builder.layouts.analysis import analyze
from clikart_builder.layouts.packed.finish import annotate
from clikart_builder.layouts.packed.pack import Packed
from clikart_builder.precision.calibrate import PackedRun, calibrate_packed
from clikart_builder.precision.convert import BFLOAT16, FLOAT16, convert
from clikart_builder.sources.find import resolve
from clikart_plugins.ops.attention.params import AttentionParams
from clikart_trt import ClikartError, KVSpecOptions
from tests.support import forms
from tests.support.models import SMOLLM2, tiny_model


class Subject:
    def __init__(self, model):
        analysis = analyze(resolve(model), KVSpecOptions(2, 127))
        self.packed = Packed(analysis.model, analysis.layers)
        self.ranges = calibrate_packed(analysis.decoder, self.packed, 128).ranges

    def convert(self, dtype):
        return convert(self.packed.model, self.ranges, dtype, "input_ids")

    def logits(self, tokens, dtype=None):
        model = rounding_in_float32(self.convert(dtype).model) if dtype else self.packed.model
        return PackedRun(Packed(model, self.packed.layers)).run(tokens).logits


def rounding_in_float32(model):
    """Computes in float32, and rounds each 16-bit value as its type would."""
    model = tidy(model)
    narrow = {v: v.dtype for n in model.graph for v in n.outputs if v.dtype in (FLOAT16, BFLOAT16)}
    widen(model)
    for value, dtype in narrow.items():
        same = op.Identity(np.zeros(1))
        replace(value, same)
        replace(same, op.Cast(op.Cast(value, to=dtype), to=FLOAT))
    model = tidy(model)
    annotate(model)
    return model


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
