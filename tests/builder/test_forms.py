"""Each form of export builds, and gives its source's logits on ragged, chunked steps."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from transformers import AutoModelForCausalLM

from clikart_builder import build
from clikart_builder.decoder.load import load_decoder
from clikart_builder.decoder.oracle import Oracle
from clikart_builder.graph.edit import FLOAT, INT32, op
from clikart_trt import KVSpecOptions, Runtime
from tests.support import forms
from tests.support.forms import Parts
from tests.support.models import tiny_checkpoint, tiny_model

KV = KVSpecOptions(batch=3, past_len_opt=32, past_len_max=127)
TOKENS = np.random.default_rng(0).integers(3, forms.VOCAB, (3, 70))
CHUNKS = ([13, 1, 40, 1, 15], [1, 1, 21, 46, 1], [30, 33, 1, 1, 5])


def built(path, tmp_path, **options):
    options = {"kv": KV, "backend": "onnxruntime", "verify": False} | options
    return build(path, tmp_path / "bundle", progress=False, **options)


def assert_logits(bundle, expected, atol=1e-3):
    runtime = Runtime.load(bundle)
    handles = [runtime.cache.add_sequence() for _ in TOKENS]
    ends = np.cumsum(CHUNKS, axis=1)
    for counts, end in zip(np.transpose(CHUNKS), ends.T, strict=True):
        chunks = [row[e - n : e].tolist() for row, n, e in zip(TOKENS, counts, end, strict=True)]
        wanted = [logits[e - 1] for logits, e in zip(expected, end, strict=True)]
        np.testing.assert_allclose(runtime.step(handles, chunks).numpy(), wanted, atol=atol)


def source_logits(path):
    oracle = Oracle(load_decoder(path))
    return [answer.logits for answer in oracle.run(TOKENS.tolist())]


def transformers_logits(family, **config):
    folder = tiny_checkpoint(family, **config)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        return model(torch.from_numpy(TOKENS)).logits.numpy()


@pytest.mark.parametrize(
    ("family", "config", "learned"),
    [
        ("llama", {}, {"kv_heads": 2, "scale": pytest.approx(32**-0.5, rel=1e-5)}),
        ("llama", {"num_key_value_heads": 1, "head_dim": 20}, {"kv_heads": 1, "head_dim": 24}),
        ("gpt2", {}, {"kv_heads": 4, "window": None}),
        ("gemma2", {}, {"window": 24, "softcap": 4.0}),
        ("bloom", {}, {"alibi_slopes": pytest.approx([4.0**-n for n in range(1, 5)])}),
        ("gpt_neox", {}, {"head_dim": 32}),
        ("gptj", {"rotary_dim": 16}, {"kv_heads": 4}),
        ("gpt_oss", {}, {"window": 24}),
    ],
)
def test_families_match_transformers(family, config, learned, tmp_path):
    bundle = built(tiny_model(family, **config), tmp_path)
    assert {name: getattr(bundle.manifest.ops[0], name) for name in learned} == learned
    assert_logits(bundle, transformers_logits(family, **config))


def window_of(size):
    def mask(rows, columns):
        return op.And(forms.causal(rows, columns), op.Greater(columns, op.Sub(rows, size)))

    return mask


def windowed(size):
    return forms.masked(window_of(size))


FORMS = {
    "gqa": lambda at: forms.decoder(at, forms.group_query(rotary=32, scale=0.1, softcap=4.0)),
    "gqa-packed-windowed": lambda at: forms.decoder(
        at, forms.group_query(packed=True, rotary=32, local_window_size=9)
    ),
    "gqa-partial-interleaved": lambda at: forms.decoder(
        at, forms.group_query(rotary=16, rotary_interleaved=1, given_positions=True)
    ),
    "gqa-sinks-int32": lambda at: forms.decoder(
        at, forms.group_query(sinks=True), Parts(dtype=INT32)
    ),
    "mha": lambda at: forms.decoder(at, forms.multi_head, Parts(kv_heads=forms.HEADS)),
    "attention-own-past": lambda at: forms.decoder(at, forms.standard_with_past),
    "attention-masked": lambda at: forms.decoder(at, windowed(20)),
    "grouped-queries": lambda at: forms.decoder(at, forms.grouped),
    "softmax-by-hand": lambda at: forms.decoder(at, forms.written_out(mix=forms.normalized_late)),
    "sink-factor": lambda at: forms.decoder(at, forms.written_out(mix=forms.sinks_as_a_factor)),
    "cropped-window": lambda at: forms.decoder(at, forms.written_out(window_of(20), keep=19)),
    "tensor-scatter": lambda at: forms.decoder(at, forms.scattered, opset=24),
    "one-token-a-step": lambda at: forms.decoder(at, forms.standard_with_past, Parts(new=1)),
    "merged": lambda at: forms.merged(forms.decoder(at, windowed(20)), at),
}


@pytest.mark.parametrize("layout", ["paged", "concat"])
@pytest.mark.parametrize("form", FORMS)
def test_forms_match_onnxruntime(form, layout, tmp_path):
    path = FORMS[form](tmp_path)
    assert_logits(built(path, tmp_path, layout=layout), source_logits(path))


@pytest.mark.rtx
@pytest.mark.parametrize("layout", ["paged", "concat"])
@pytest.mark.parametrize("form", FORMS)
def test_forms_build_for_tensorrt_rtx(form, layout, tmp_path):
    bundle = built(FORMS[form](tmp_path), tmp_path, layout=layout, backend="tensorrt-rtx")
    assert len(list(bundle.path.rglob("*.plan"))) == (3 if layout == "paged" else 1)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_names_and_order_mean_nothing(family, tmp_path):
    # GPT-2's two tables are equally long here, so only the tied one tells ids from positions.
    config = {"n_positions": 260, "tie_word_embeddings": True} if family == "gpt2" else {}
    path, names = forms.scrambled(tiny_model(family, **config) / "model.onnx", tmp_path)
    bundle = built(path, tmp_path)
    found = {
        tensor.name: (tensor.role, tensor.layer) for tensor in bundle.manifest.signature.inputs
    }
    assert found[names["past_key_values.1.value"]] == ("value", 1)
    assert found[names["attention_mask"]] == ("mask", None)
    assert_logits(bundle, transformers_logits(family, **config))


@pytest.mark.parametrize("view", [lambda table: op.Cast(table, to=FLOAT), op.Sin])
def test_a_computed_table_of_positions_is_not_the_embedding(view, tmp_path):
    parts = Parts()
    table = view(parts.weight(forms.POSITIONS, forms.HEADS * forms.DIM))
    parts.embed = lambda rows: op.Add(op.Gather(rows, parts.ids), op.Gather(table, parts.positions))
    path, names = forms.scrambled(forms.decoder(tmp_path, forms.written_out(), parts), tmp_path)
    assert load_decoder(path).signature.having("ids")[0].name == names[parts.ids.name]


def test_tables_read_through_a_clamp_or_by_gather_nd(tmp_path):
    parts = Parts()
    table = parts.weight(forms.POSITIONS, forms.HEADS * forms.DIM)
    parts.embed = lambda rows: op.Add(
        op.Gather(rows, op.Max(parts.ids, 0)),
        op.GatherND(table, op.Unsqueeze(parts.positions, [2])),
    )
    bundle = built(forms.decoder(tmp_path, forms.written_out(), parts), tmp_path, kv=None)
    assert bundle.manifest.signature.having("ids")[0].name == parts.ids.name
    assert bundle.manifest.limits.max_seq_len == forms.POSITIONS


def test_a_tied_embedding_is_never_transposed(tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    graph = load_decoder(model / "model.onnx").original.graph
    assert not any(
        node.op_type == "Transpose" and node.inputs[0].is_initializer() for node in graph
    )
    assert_logits(built(model, tmp_path), transformers_logits("llama", tie_word_embeddings=True))


def test_a_graph_that_onnxruntime_optimized(tmp_path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    path, _ = forms.scrambled(tiny_model() / "model.onnx", tmp_path)
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(path, options)
    assert "com.microsoft" in load_decoder(tmp_path / "optimized.onnx").original.opset_imports
    assert_logits(built(tmp_path / "optimized.onnx", tmp_path), transformers_logits("llama"))


@pytest.mark.parametrize(("longest", "window"), [(8191, 5000), (5000, 5000), (4999, None)])
def test_a_window_is_read_out_to_the_built_length(longest, window, tmp_path):
    path = forms.decoder(tmp_path, windowed(5000))
    bundle = built(path, tmp_path, kv=KVSpecOptions(1, longest))
    assert [layer.window for layer in bundle.manifest.layers] == [window] * 2


def test_a_present_cropped_for_a_window_of_the_built_length(tmp_path):
    path = forms.decoder(tmp_path, forms.written_out(window_of(128), keep=127))
    assert built(path, tmp_path).manifest.layers[0].window is None


@pytest.mark.parametrize("layout", ["paged", "concat"])
def test_unused_inputs_and_extra_outputs(layout, tmp_path):
    parts = Parts()
    parts.extra.append(ir.val("token_types", INT32, ["batch", "new"]))
    path = forms.decoder(tmp_path, forms.standard_with_past, parts)
    expected, model = source_logits(path), onnx.load(path)
    graph = model.graph
    for kind, dtype in (("Softmax", onnx.TensorProto.FLOAT), ("ArgMax", onnx.TensorProto.INT64)):
        graph.node.append(onnx.helper.make_node(kind, [graph.output[0].name], [kind], axis=-1))
        graph.output.append(onnx.helper.make_tensor_value_info(kind, dtype, None))
    onnx.save(model, tmp_path / "more.onnx")
    assert_logits(built(tmp_path / "more.onnx", tmp_path, layout=layout), expected)


@pytest.mark.parametrize("layout", ["paged", "concat"])
def test_logits_of_the_last_token_only(layout, tmp_path):
    path = forms.decoder(tmp_path, forms.standard_with_past)
    expected, model = source_logits(path), onnx.load(path)
    graph = model.graph
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(-1), "last"))
    graph.node.append(
        onnx.helper.make_node("Gather", [graph.output[0].name, "last"], ["z"], axis=1)
    )
    graph.output[0].name = "z"
    onnx.save(model, tmp_path / "last.onnx")
    assert_logits(built(tmp_path / "last.onnx", tmp_path, layout=layout), expected)


def test_concat_pads_no_graph_that_attends_to_padding(tmp_path):
    def by_position(parts, x):
        return op.Add(x, op.Gather(parts.weight(forms.POSITIONS, 1), parts.positions))

    # This graph reads only the mask's shape.
    path = forms.decoder(tmp_path, forms.masked(forms.causal), between=by_position)
    assert_logits(built(path, tmp_path, layout="concat"), source_logits(path))
    path = forms.decoder(tmp_path, forms.multi_head, Parts(kv_heads=forms.HEADS))
    assert not built(path, tmp_path, layout="concat").manifest.mixes_tokens


def add_positions(parts, x):
    total, new = (op.Shape(value, start=1) for value in (parts.mask, parts.ids))
    table = parts.weight(forms.POSITIONS, forms.HEADS * forms.DIM)
    return op.Add(x, op.Slice(op.Slice(table, [0], total, [0]), op.Sub(total, new), total, [0]))


def test_positions_cut_from_a_table_by_the_past_length(tmp_path):
    path = forms.decoder(tmp_path, forms.masked(forms.causal), between=add_positions)
    assert_logits(built(path, tmp_path), source_logits(path))


@pytest.mark.rtx
def test_a_concat_profile_may_end_at_the_end_of_such_a_table(tmp_path):
    path = forms.decoder(tmp_path, forms.masked(forms.causal), between=add_positions)
    bundle = built(path, tmp_path, kv=None, layout="concat", backend="tensorrt-rtx")
    assert bundle.manifest.limits.max_seq_len == forms.POSITIONS
