"""ONNX files from onnxruntime's own quantizers, against onnxruntime running those files."""

import logging

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from clikart_trt import ClikartError, Runtime
from tests.builder.test_forms import TOKENS, assert_logits, built
from tests.builder.test_lowering import with_int4_layers
from tests.support import double
from tests.support.models import tiny_model

RELU = {"hidden_act": "relu"}
SYMMETRIC = {"ActivationSymmetric": True, "WeightSymmetric": True, "AddQDQPairToWeight": True}
SYMMETRIC |= {"OpTypesToExcludeOutputQuantization": ["MatMul"], "DedicatedQDQPair": True}


@pytest.fixture(autouse=True)
def quiet():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


def float_model(folder):
    """With each weight as a product's own operand, which is where the quantizers look for it."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folder / "float.onnx")
    model = onnx.load(tiny_model(**RELU) / "model.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return folder / "float.onnx"


def feeds(path):
    given = {"input_ids": TOKENS, "attention_mask": np.ones_like(TOKENS)}
    given["position_ids"] = np.indices(TOKENS.shape)[1]
    names = [value.name for value in onnx.load(path).graph.input]
    return {name: given.get(name, np.zeros((3, 2, 0, 32), np.float32)) for name in names}


def logits_of(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(["logits"], feeds(path))[0]


def bundle_logits(bundle):
    runtime = Runtime.load(bundle)
    handles = [runtime.cache.add_sequence() for _ in TOKENS]
    return runtime.step(handles, TOKENS.tolist(), "all").numpy().reshape(*TOKENS.shape, -1)


def static(source, target, **options):
    class Reader(quantization.CalibrationDataReader):
        batches = iter([feeds(source)])

        def get_next(self):
            return next(self.batches, None)

    graph = onnx.load(source).graph
    weights = {tensor.name for tensor in graph.initializer}
    names = [n.name for n in graph.node if n.op_type == "MatMul" and n.input[1] in weights]
    names += [n.name for n in graph.node if n.op_type == "Relu"]
    quantization.quantize_static(source, target, Reader(), nodes_to_quantize=names, **options)


def weights_only(source, target, **options):
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, **options)
    quantizer.process()
    quantizer.model.save_model_to_file(target)


QUANTIZERS = {
    "static": static,  # It folds each Relu into the range of the next Q.
    "symmetric": lambda *paths: static(*paths, per_channel=True, extra_options=SYMMETRIC),
    "dynamic": quantization.quantize_dynamic,
}


@pytest.mark.parametrize("name", QUANTIZERS)
def test_a_file_with_int8_activations_builds_and_is_no_worse_than_itself(name, tmp_path):
    source, path = float_model(tmp_path), tmp_path / "int8.onnx"
    QUANTIZERS[name](source, path)
    bundle, exact = built(path, tmp_path, verify=True), logits_of(source)
    assert bundle.manifest.artifacts["onnxruntime"].activations == ("int8",)
    assert 0 < np.std(bundle_logits(bundle) - exact) < np.std(logits_of(path) - exact)


def test_float32_gives_a_qdq_files_weights_and_no_rounded_activations(tmp_path):
    source, path = float_model(tmp_path), tmp_path / "int8.onnx"
    QUANTIZERS["symmetric"](source, path)
    bundle, model = built(path, tmp_path, dtype="float32"), onnx.load(path)
    weights = {tensor.name for tensor in model.graph.initializer}
    rounded = {n.output[0] for n in model.graph.node if n.op_type == "QuantizeLinear"}
    rounded -= {n.output[0] for n in model.graph.node if weights.issuperset(n.input)}
    for node in model.graph.node:
        if not rounded.isdisjoint([*node.input, *node.output]):
            node.CopyFrom(onnx.helper.make_node("Identity", node.input[:1], node.output))
    del model.graph.value_info[:]
    onnx.save(model, tmp_path / "weights.onnx")
    assert_logits(bundle, logits_of(tmp_path / "weights.onnx"))


def test_integer_operators_are_refused_with_a_way_out(tmp_path):
    source, path = float_model(tmp_path), tmp_path / "int8.onnx"
    static(source, path, quant_format=quantization.QuantFormat.QOperator)
    with pytest.raises(ClikartError, match=r"quantized activations.*--quantize int8"):
        built(path, tmp_path)


@pytest.mark.parametrize(
    "backend", ["onnxruntime", pytest.param("tensorrt-rtx", marks=pytest.mark.rtx)]
)
def test_asymmetric_int4_qdq(backend, tmp_path):
    path = tmp_path / "int4.onnx"
    weights_only(float_model(tmp_path), path, quant_format=quantization.QuantFormat.QDQ)
    assert onnx.TensorProto.UINT4 in {t.data_type for t in onnx.load(path).graph.initializer}
    bundle = built(path, tmp_path, backend=backend)
    if backend == "onnxruntime":
        assert_logits(bundle, logits_of(path))
    else:
        stored = sum(np.prod(t.dims) for t in onnx.load(path).graph.initializer)
        assert bundle.manifest.artifacts[backend].cost.weight_bytes < 1.2 * stored


def test_the_cpu_uses_int8_products_where_the_file_asks_unless_told_float32(tmp_path):
    path = tmp_path / "int4.onnx"
    weights_only(float_model(tmp_path), path, accuracy_level=4)
    fast = logits_of(path)
    bundle = built(path, tmp_path, verify=True)
    rounding, got = bundle.manifest.artifacts["onnxruntime"].rounding, bundle_logits(bundle)
    exact = bundle_logits(built(path, tmp_path, dtype="float32"))
    assert np.std(got - exact) == pytest.approx(np.std(fast - exact), rel=0.2)
    assert abs(got - exact).max() / abs(exact).max() == pytest.approx(rounding.largest, rel=0.5)
    weights_only(float_model(tmp_path), path)
    np.testing.assert_allclose(exact, logits_of(path), atol=1e-3)


@pytest.mark.parametrize("takes_32", [False, True])
def test_full_tensorrt_gets_blocks_of_32_only_if_it_takes_them(takes_32, tmp_path, monkeypatch):
    double.install(monkeypatch)
    blocks, fault = set(), double.builder._dequantize_fault

    def watched(model, node):
        (size,) = (a.i for a in node.attribute if a.name == "block_size")
        found = None if takes_32 and size == 32 else fault(model, node)
        blocks.update([] if found else [size])
        return found

    monkeypatch.setattr(double.builder, "_dequantize_fault", watched)
    built(with_int4_layers(tmp_path), tmp_path, backend="tensorrt", verify=True)
    assert blocks == {32 if takes_32 else 64}
