"""Attention that reads the QKV product in place: what is fused, what is not, and the results."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest
import torch
from transformers import AutoModelForCausalLM

from clikart_builder.graph.edit import FLOAT, INT32, constant, derived, extract, make_node, op
from clikart_builder.graph.evaluate import Evaluator
from clikart_builder.graph.joined import join_weights
from clikart_builder.graph.quantized import Dequantized
from clikart_builder.graph.readers import Reader
from clikart_builder.graph.weights import Retyped, Transposed
from clikart_builder.layouts.analysis import analyze
from clikart_builder.layouts.packed.attention.fuse import fuse_attention
from clikart_builder.layouts.packed.finish import annotate, op_nodes
from clikart_builder.layouts.packed.pack import Packed
from clikart_builder.layouts.packed.run import PackedRun
from clikart_builder.options import BuildOptions
from clikart_builder.precision.convert import convert
from clikart_builder.precision.rounding import with_rounding
from clikart_builder.sources.find import resolve
from clikart_plugins.ops.attention.heads import HeadSplitter
from clikart_plugins.ops.attention.reference import ReferenceAttention
from clikart_trt import KVSpecOptions, Runtime
from clikart_trt.backends import host
from tests.builder.quantized.test_backends import FP8, shuffled, weight
from tests.builder.test_forms import TOKENS, built
from tests.support import double
from tests.support.attention_problem import layer
from tests.support.models import once, tiny_checkpoint

LONG = 1 << 17
SCALED = {"rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": LONG // 16}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG_ROPE = SCALED | {"rope_type": "longrope", "partial_rotary_factor": 0.75}
LONG_ROPE |= {"short_factor": [1.0] * 12, "long_factor": [1.0 + i for i in range(12)]}


def varied(family, **config):
    """With norms and biases that are not all ones and zeros."""

    def make(folder):
        model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint(family, **config))
        generator = torch.Generator().manual_seed(0)
        for vector in (p.data for p in model.parameters() if p.ndim == 1):
            vector += 0.3 * torch.randn(vector.shape, generator=generator)
        model.save_pretrained(folder)

    folder = once(f"{family}-varied", config, make)
    return folder, AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


@pytest.mark.parametrize(
    ("family", "rope", "learned"),
    [
        ("qwen3", SCALED | {"rope_type": "yarn"}, (32, False, 1e-6)),
        ("glm", LLAMA3 | {"partial_rotary_factor": 0.5}, (16, True, None)),  # with biases
        ("phi3", LONG_ROPE, (24, False, None)),
    ],
)
def test_the_float16_graph_gives_transformers_keys_at_long_positions(family, rope, learned):
    sizes = {"max_position_embeddings": LONG, "original_max_position_embeddings": LONG // 16}
    folder, theirs = varied(family, num_hidden_layers=1, rope_parameters=rope, **sizes)
    options = BuildOptions(kv=KVSpecOptions(1, LONG - 1), long_rope=rope is LONG_ROPE)
    analysis = analyze(resolve(folder), options)
    model, (fused,), ranges = fuse_attention(analysis.model, analysis.ops, {}, LONG)
    assert (fused.rotary_dim, fused.interleaved, fused.epsilon) == learned

    model = with_rounding(convert(model, ranges, "float16", "input_ids").model)
    ids, positions = np.int32([[5, 80, 200, 17], [0, 9001, 70_003, LONG - 1]])
    given, wanted = model.graph.inputs[:3], op_nodes(model)[0].inputs
    feeds = dict(zip(given, (ids, np.zeros((4, 128), np.float32), positions), strict=True))
    found = Evaluator(given, wanted, model.opset_imports)(feeds)
    _, keys, values = HeadSplitter(fused)(*(torch.from_numpy(found[value]) for value in wanted))
    with torch.no_grad():
        ids, positions = (torch.from_numpy(array)[None].long() for array in (ids, positions))
        (cached,) = theirs(ids, position_ids=positions).past_key_values.layers
    for ours, expected in ((keys, cached.keys), (values, cached.values)):
        torch.testing.assert_close(ours, expected[0].swapaxes(0, 1), rtol=0, atol=0.01)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("backend", "layout", "loads"),
    [
        (host.TENSORRT, "paged", [({}, 0.01), ({"kv_dtype": "fp8"}, 0.15)]),
        (host.RTX, "continuous", [({}, 0.01), ({"attention": ReferenceAttention}, 0.01)]),
    ],
)
def test_gemma_3_equals_transformers_on_the_double(
    backend, layout, loads, device, tmp_path, monkeypatch
):
    """Norms of (1 + w), biases, two tables of angles, and a window that releases blocks."""
    double.install(monkeypatch, device=device)
    folder, theirs = varied("gemma3_text", attention_bias=True)
    bundle = built(folder, tmp_path, backend=backend, layout=layout)
    assert [(op.table, op.epsilon) for op in bundle.manifest.ops_on(backend)] == [
        (0, 1e-6),
        (1, 1e-6),
    ]
    assert {op.kind for op in bundle.manifest.ops} == {"attention"}
    with torch.no_grad():
        expected = theirs(torch.from_numpy(TOKENS[:2])).logits
    for options, tolerance in loads:
        runtime = Runtime.load(bundle, cuda_graphs=False, check=False, **options)
        handles = [runtime.cache.add_sequence() for _ in expected]
        for start, end in ((0, 45), (45, 46), (46, 63), (63, 64), (64, 65)):
            got = runtime.step(handles, TOKENS[:2, start:end].tolist()).cpu()
            assert (got - expected[:, end - 1]).norm() < tolerance * expected[:, end - 1].norm()


def rotary(x, positions, sign=1.0, second=lambda positions: positions):
    """Of `[T, heads, 8]`. The second element of each pair gets the angles of `second`."""
    a, b = (op.Slice(x, [start], [start + 4], [2]) for start in (0, 4))
    one, other = (op.Mul(p, [1.0, 0.3, 0.1, 0.01]) for p in (positions, second(positions)))
    a_turned = op.Sub(op.Mul(a, op.Cos(one)), op.Mul(op.Mul(b, sign), op.Sin(one)))
    b_turned = op.Add(op.Mul(b, op.Cos(other)), op.Mul(op.Mul(a, sign), op.Sin(other)))
    return op.Concat(a_turned, b_turned, axis=2)


def norm(x, epsilon=1e-5):
    return op.RMSNormalization(x, np.arange(-3.0, 5), epsilon=epsilon)  # One weight is 0.


def both(change):
    return lambda q, k, v, p: (change(q, p), change(k, p), v)


USUAL = {
    "norms and rotary": both(lambda x, p: rotary(norm(x), p)),
    "norms alone": both(lambda x, p: norm(x)),
    "turned the other way": both(lambda x, p: rotary(x, p, sign=-1.0)),
    "q scaled first": lambda q, k, v, p: (rotary(op.Mul(q, 0.3), p), rotary(k, p), v),
    "k is v": lambda q, k, v, p: (rotary(q, p), rotary(v, p), v),
}
UNUSUAL = {
    "clipped far out": both(lambda x, p: rotary(op.Clip(x, -1e9, 1e9), p)),
    "norms after rotary": both(lambda x, p: norm(rotary(x, p))),
    "centred": both(lambda x, p: norm(op.Sub(x, op.ReduceMean(x, [2])))),
    "two epsilons": lambda q, k, v, p: (norm(q), norm(k, 1e-6), v),
    "v normalized": lambda q, k, v, p: (norm(q), norm(k), norm(v)),
    "k alone turned": lambda q, k, v, p: (q, rotary(k, p), v),
    "other angles at the last position": both(
        lambda x, p: rotary(x, p, second=lambda p: op.Min(p, 9998.0))
    ),
    "q scaled at late positions": lambda q, k, v, p: (
        op.Mul(rotary(q, p), op.Max(op.Div(p, 9000.0), 1.0)),
        rotary(k, p),
        v,
    ),
}


def packed_layer(change, wrap=lambda index, array: array):
    """Four query heads of 8 on two KV heads, from a table of embeddings."""
    rng = np.random.default_rng(0)
    names = {"input_ids": "tokens", "position_ids": "tokens", "logit_rows": "rows"}
    inputs = [ir.val(name, INT32, [size]) for name, size in names.items()]
    x = op.Gather(rng.standard_normal((20, 16)), inputs[0])
    weights = (wrap(i, rng.standard_normal((16, n)) / 4) for i, n in enumerate((32, 16, 16)))
    heads = (op.Reshape(op.MatMul(x, w), [0, -1, 8]) for w in weights)
    qkv = change(*heads, op.Reshape(op.Cast(inputs[1], to=FLOAT), [-1, 1, 1]))
    qkv = [op.Identity(value) for value in qkv]
    (out,) = make_node("KVCacheAttention", *qkv, domain="clikart", layer=0).outputs
    logits = op.MatMul(op.Reshape(out, [-1, 32]), rng.standard_normal((32, 20)))
    for value, name in zip((*qkv, out), ("q", "k", "v", "out"), strict=True):
        value.name = f"attention.0.{name}"
    annotate(model := extract(inputs, [logits], {"": 23}))
    return Packed(model, (layer(4, 2, 8),))


def fused_and_compared(packed):
    model, ops, _ = fuse_attention(packed.model, packed.ops, {}, 10_000)
    runs = (PackedRun(each).run([list(range(20))]) for each in (Packed(model, ops), packed))
    np.testing.assert_allclose(*(answer.logits for (answer,) in runs), atol=1e-4)
    return op_nodes(model)[0]


@pytest.mark.parametrize("name", USUAL | UNUSUAL)
def test_only_the_usual_form_leaves_the_graph(name):
    node = fused_and_compared(packed_layer((USUAL | UNUSUAL)[name]))
    assert node.inputs[0].producer().op_type == ("MatMul" if name in USUAL else "Identity")


def test_products_that_cannot_be_one_are_laid_side_by_side():
    quantized = Dequantized(weight("int4", (1, 16), k=16, n=16), transposed=True)
    packed = packed_layer(USUAL["norms and rotary"], lambda i, array: quantized if i else array)
    assert fused_and_compared(packed).inputs[0].producer().op_type == "Concat"


def joined(*tensors):
    return join_weights([Reader(make_node("MatMul"), constant(t), True) for t in tensors])


def test_joined_weights_are_not_read_or_widened():
    halves = [derived(pytest.fail, ir.DataType.BFLOAT16, [n, 8]) for n in (4, 2)]
    stored = joined(*(Retyped(Transposed(half), FLOAT) for half in halves)).stored.stored
    assert (stored.dtype, tuple(stored.shape)) == (ir.DataType.BFLOAT16, (6, 8))


@pytest.mark.parametrize(
    ("first", "changes", "joins"),
    [
        (weight("int4", (1, 64), zeros=0, order=shuffled), {"zeros": None}, True),
        (weight("fp8", (128, 128), n=192), {"factor": 0.5}, True),
        (weight("fp8", (None, None)), vars(weight("fp8", (None, None), n=64)), True),
        (weight("int4", (1, 64), order=shuffled), {"order": lambda: shuffled()[::-1]}, False),
        (weight("int4", (1, 64)), {"input_factors": shuffled}, False),
        (weight("fp4", (1, 16), scale_type=FP8), {"factor": 0.5}, False),
    ],
)
def test_quantized_weights_are_joined_as_they_are_stored(first, changes, joins):
    parts = [Dequantized(w, transposed=True) for w in (first, replace(first, **changes))]
    found = joined(*parts)
    assert (found is not None) == joins
    if joins:
        assert found.weight.element == first.element
        np.testing.assert_allclose(found.numpy(), np.hstack([p.numpy() for p in parts]), rtol=1e-6)
