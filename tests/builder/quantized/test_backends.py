"""Each backend's form of each kind of weight computes the dequantized product, at its size."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

from clikart_builder.graph.edit import FLOAT, INT64, extract, op
from clikart_builder.graph.files import write_model
from clikart_builder.graph.quantized import ELEMENTS, Activations, Dequantized, Quantized
from clikart_builder.precision.convert import convert, sum_in_float32
from clikart_builder.precision.quantized.cpu import CpuWriter
from clikart_builder.precision.quantized.restate import restate
from clikart_builder.precision.quantized.tensorrt import INT4_BLOCKS, TensorRtWriter
from clikart_builder.precision.rounding import with_rounding
from clikart_builder.targets.gpus import elements_of
from clikart_builder.targets.plans import build_plans
from clikart_trt.specs import Profile
from tests.builder.test_lowering import run

FP8, E8M0 = ELEMENTS["fp8"], ir.DataType.FLOAT8E8M0


def weight(element, block, k=256, n=256, signs=False, zeros=None, scale_type=FLOAT, **more):
    rng = np.random.default_rng(0)
    block = (block[0] or n, block[1] or k)
    grid, limit = (-(-n // block[0]), -(-k // block[1])), 1 << ELEMENTS[element].bitwidth - 1
    codes = rng.integers(-limit, limit, (n, k)).astype(np.int8)
    if "fp" in element:
        codes = rng.integers(2 * limit, size=(n, k)).astype(np.uint8)
        codes[codes & 127 == 127] = 0  # FP8's NaN
    scales = rng.uniform(-1 if signs else 0.25, 1, grid) / (448 if element == "fp8" else limit)
    scales = scales.astype(np.float16).astype(np.float32).astype(scale_type.numpy())
    if scales.size > 1 and scale_type != E8M0:
        scales[0, 0] = 0
    points = rng.integers(-limit, limit, grid) + (zeros or 0)
    return Quantized(
        element=element,
        shape=(n, k),
        block=block,
        codes=codes.copy,
        scales=scales.copy,
        scale_type=scale_type,
        zeros=None if zeros is None else points.copy,
        **more,
    )


def shuffled():
    return np.random.default_rng(1).permutation(256)


WEIGHTS = {
    "int4": weight("int4", (1, 128)),
    "int4 in 32 with negative scales": weight("int4", (1, 32), signs=True),
    "int4 with zero points": weight("int4", (1, 64), zeros=0, signs=True),
    "int4 with fractional zero points": weight("int4", (1, 128), zeros=0.25),
    "int4 in activation order": weight("int4", (1, 128), zeros=0, order=shuffled),
    "int4 with input factors": weight("int4", (1, 128), input_factors=lambda: shuffled() / 256),
    "int4 in 96 with a short end": weight("int4", (1, 96), k=344, zeros=0),
    "int4 by channel": weight("int4", (1, None)),
    "int8 by channel": weight("int8", (1, None)),
    "int8 by tensor with a zero point": weight("int8", (None, None), zeros=0),
    "int8 in blocks": weight("int8", (1, 128), signs=True),
    "fp8 by tensor": weight("fp8", (None, None)),
    "fp8 by channel": weight("fp8", (1, None)),
    "fp8 in squares": weight("fp8", (128, 128)),
    "fp8 in ragged squares": weight("fp8", (128, 128), k=320, n=192),
    "nvfp4": weight("fp4", (1, 16), scale_type=FP8, factor=0.3),
    "mxfp4": weight("fp4", (1, 32), scale_type=E8M0),
}


def tensorrt(sm, *, full=False, activations=True):
    blocks = (64, 128) if full else INT4_BLOCKS
    return TensorRtWriter(elements_of([sm]), blocks, not full, activations)


WRITERS = {
    "cpu": lambda: CpuWriter(activations=True),
    "rtx": lambda: tensorrt(120),
    "rtx without the types": lambda: tensorrt(86),
    "full": lambda: tensorrt(100, full=True),
}


def product(weight, *, gemm=False):
    x = ir.val("x", FLOAT, ["tokens", weight.shape[1]])
    if gemm:
        bias = np.ones(weight.shape[0], np.float32)
        y = op.Gemm(x, Dequantized(weight), bias, transB=1, alpha=0.5, beta=2.0)
    else:
        y = op.MatMul(x, Dequantized(weight, transposed=True))
    y.name, y.dtype = "y", FLOAT
    return extract([x], [y], {"": 23})


def in_float16(model, writer):
    return sum_in_float32(restate(convert(model, {}, "float16", "x").model, writer))


def inputs(weight):
    return np.random.default_rng(2).standard_normal((5, weight.shape[1]), np.float32)


def error(model, x, expected):
    return abs(run(with_rounding(model), x) - expected).max() / abs(expected).max()


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("name", WEIGHTS)
def test_products(name, writer):
    weight = WEIGHTS[name]
    x, matrix = inputs(weight), weight.dequantize()
    exact = restate(product(weight), WRITERS[writer]())
    assert error(exact, x, x @ matrix.T) < 1e-5
    assert not any(
        isinstance(v.const_value, Dequantized) for v in exact.graph.initializers.values()
    )
    if writer != "cpu":
        narrow = in_float16(product(weight, gemm=True), WRITERS[writer]())
        assert error(narrow, x, x @ matrix.T / 2 + 2) < 3e-3
    for node in exact.graph if writer == "full" else ():
        scales = node.inputs[1].const_value if node.op_type == "DequantizeLinear" else None
        if scales is not None:
            assert (scales.numpy() > 0).all() and len(node.inputs) == 2
            assert node.attributes.get_int("block_size") in (None, 64, 128)


@pytest.mark.parametrize("writer", WRITERS)
def test_activation_order_may_pass_before_a_norm(writer):
    weight, gain = WEIGHTS["int4 in activation order"], shuffled().astype(np.float32) / 100
    x, given = ir.val("x", FLOAT, ["tokens", 256]), inputs(weight)
    size = op.ReduceL2(x, [-1])
    unit = op.Div(x, size)
    normed = op.Mul(gain, unit)
    size.shape, unit.shape, normed.shape = ir.Shape(["tokens", 1]), x.shape, x.shape
    y = op.MatMul(normed, Dequantized(weight, transposed=True))
    y.name, y.dtype = "y", FLOAT
    model = restate(extract([x], [y], {"": 23}), WRITERS[writer]())
    expected = gain * given / np.linalg.norm(given, axis=1, keepdims=True) @ weight.dequantize().T
    assert error(model, given, expected) < 1e-5
    assert "Gather" in [node.op_type for node in model.graph.inputs[0].consumers()]


def test_products_of_one_quantized_input_become_one():
    how = Activations("fp8", 0.005)
    first, second = (weight("fp8", (None, None), n=n, activations=how) for n in (64, 256))
    x, given = ir.val("x", FLOAT, ["tokens", 256]), inputs(first)
    y = op.Concat(*(op.MatMul(x, Dequantized(w, transposed=True)) for w in (first, second)), axis=1)
    y.name, y.dtype = "y", FLOAT
    model = restate(extract([x], [y], {"": 23}), tensorrt(120))
    matrix = np.concatenate([first.dequantize(), second.dequantize()])
    assert error(model, given, rounded(given, 0.005, FP8.numpy()) @ matrix.T) < 1e-5
    assert [node.op_type for node in model.graph].count("MatMul") == 1


@pytest.mark.parametrize("writer", ["cpu", "rtx", "rtx without the types"])
@pytest.mark.parametrize("name", WEIGHTS)
def test_lookups(name, writer):
    weight, ids = WEIGHTS[name], ir.val("ids", INT64, [1, "tokens"])
    rows = op.Gather(Dequantized(weight), ids)
    rows.dtype = FLOAT
    model = restate(extract([ids], [rows], {"": 23}), WRITERS[writer]())
    picked = np.array([[0, 130, 7]])
    assert error(model, picked, weight.dequantize()[picked]) < 1e-6


def rounded(x, scale, dtype):
    if dtype == np.int8:
        return np.rint(x / scale).clip(-128, 127) * scale
    largest = float(ml_dtypes.finfo(dtype).max)
    return (x / scale).clip(-largest, largest).astype(dtype).astype(np.float32) * scale


def by_token(x, largest, dtype):
    return rounded(x, abs(x).max(axis=-1, keepdims=True) / largest, dtype)


def in_nvfp4(x):
    blocks = x.reshape(-1, 16)
    scales = rounded(abs(blocks).max(axis=1, keepdims=True) / 6, 0.002, FP8.numpy())
    return rounded(blocks, scales, ml_dtypes.float4_e2m1fn).reshape(x.shape)


ACTIVATIONS = [
    ("int8 by channel", Activations("int8", 0.02), lambda x: rounded(x, 0.02, np.int8)),
    ("int8 by channel", Activations("int8"), lambda x: by_token(x, 127, np.int8)),
    ("fp8 by tensor", Activations("fp8", 0.005), lambda x: rounded(x, 0.005, FP8.numpy())),
    ("fp8 by channel", Activations("fp8"), lambda x: by_token(x, 448, FP8.numpy())),
    ("nvfp4", Activations("fp4", 0.002, 16), in_nvfp4),
]


@pytest.mark.parametrize(("name", "activations", "reference"), ACTIVATIONS)
def test_activations_are_quantized_where_the_gpu_has_the_type(name, activations, reference):
    weight = replace(WEIGHTS[name], activations=activations)
    x, matrix = inputs(weight), weight.dequantize()
    for sm, asked in ((120, True), (120, False), (89, True), (86, True)):
        writer = tensorrt(sm, activations=asked)
        model = restate(product(weight), writer)
        expected = asked and sm >= {"int8": 80, "fp8": 89, "fp4": 120}[weight.element]
        assert writer.quantized == ({weight.element} if expected else set())
        assert error(model, x, (reference(x) if expected else x) @ matrix.T) < 1e-5


def cost_of(model, folder, sm):
    costs, profile = [], Profile("decode", {"tokens": (1, 8, 8)}, {})
    graphs = [write_model(model, folder / "graph.onnx")]
    build_plans(graphs, [profile], "tensorrt-rtx", folder, targets=[sm], on_plan=costs.append)
    return costs[0]


@pytest.mark.rtx
@pytest.mark.parametrize(
    ("name", "sm"), [(name, 86) for name in WEIGHTS] + [(n, 120) for n in WEIGHTS if "fp" in n]
)
def test_weights_keep_their_size_in_tensorrt_rtx(name, sm, tmp_path):
    weight = WEIGHTS[name]
    if "int" in name:
        weight = replace(weight, activations=Activations("int8"))
    else:
        weight = replace(weight, activations=Activations(weight.element, 0.01))
    cost = cost_of(in_float16(product(weight), tensorrt(sm)), tmp_path, sm)
    # Beside the codes lie scales, zero points, padding and a column for each block's mean.
    assert cost.weight_bytes < np.prod(weight.shape) * (ELEMENTS[weight.element].itemsize + 0.3)
