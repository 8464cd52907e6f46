"""Full TensorRT gets only the int4 weights that it supports."""

import numpy as np
import onnx_ir as ir
import pytest

from clikart_builder.graph.edit import FLOAT, extract, op
from clikart_builder.precision.convert import sum_in_float32
from clikart_builder.precision.int4 import BLOCK_SIZES, restate_int4
from clikart_builder.targets import artifacts
from tests.builder.test_forms import built
from tests.builder.test_lowering import run, with_int4_layers
from tests.builder.test_precision import FLOAT32_SUMS, accumulation_types
from tests.support import double

RNG = np.random.default_rng(0)


def int4(*shape):
    return ir.Tensor(RNG.integers(-8, 8, shape).astype(ir.DataType.INT4.numpy()))


@pytest.mark.parametrize("block", [16, 32, 64, 128, 256])
@pytest.mark.parametrize("axis", [0, 1])
def test_restated_weights_give_the_same_product(block, axis):
    shape = [256 // block if index == axis else 256 for index in range(2)]
    scales = RNG.uniform(-1, 1, shape).astype(np.float32)
    scales[0, 0] = 0
    zeros = [int4(*shape)] if axis else []
    x = ir.val("x", FLOAT, ["tokens", 256])
    weights = op.DequantizeLinear(int4(256, 256), scales, *zeros, axis=axis, block_size=block)
    y = op.MatMul(x, weights)
    y.dtype = FLOAT
    model = extract([x], [y], {"": 23})
    restated = restate_int4(model)
    kept = [node for node in restated.graph if node.op_type == "DequantizeLinear"]
    assert len(kept) == (axis == 0)
    for node in kept:
        assert node.attributes.get_int("block_size") in BLOCK_SIZES
        assert (node.inputs[1].const_value.numpy() > 0).all()
    rows = np.eye(256, dtype=np.float32)
    np.testing.assert_allclose(run(restated, rows), run(model, rows), atol=1e-5)


def test_an_int4_decoder_builds_and_verifies_on_the_double(tmp_path, monkeypatch):
    double.install(monkeypatch)
    bundle = built(with_int4_layers(tmp_path), tmp_path, backend="tensorrt", verify=True)
    assert len(bundle.manifest.artifacts["tensorrt"].files) == 1


@pytest.mark.rtx
def test_tensorrt_rtx_builds_the_restated_form_too(tmp_path, monkeypatch):
    monkeypatch.setattr(artifacts, "sum_in_float32", lambda m: sum_in_float32(restate_int4(m)))
    bundle = built(with_int4_layers(tmp_path), tmp_path, backend="tensorrt-rtx")
    files = bundle.manifest.artifacts["tensorrt-rtx"].files
    assert len(files) == 3
    assert accumulation_types(map(bundle.file, files)) == {FLOAT32_SUMS}
