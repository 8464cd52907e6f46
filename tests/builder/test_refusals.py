"""What would be wrong is refused, with its cause."""

import json
import shutil

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from clikart_builder import generate_kv_input_specs
from clikart_builder.graph.edit import BOOL, FLOAT, INT64, op
from clikart_builder.layouts.packed import run
from clikart_builder.options import BuildOptions
from clikart_trt import ClikartError, KVSpecOptions
from tests.builder.test_forms import assert_logits, built, source_logits, transformers_logits
from tests.support import forms
from tests.support.models import tiny_checkpoint, tiny_model


def refusal(path, tmp_path, **options):
    with pytest.raises(ClikartError) as error:
        built(path, tmp_path, **options)
    assert not (tmp_path / "bundle").exists()
    return str(error.value)


def test_a_cache_whose_rows_meet_a_weight(tmp_path):
    message = refusal(tiny_checkpoint("doge", num_hidden_layers=1), tmp_path)
    assert "all cached rows of 'past_key_values.0.value' by a weight" in message


def in_shifted_chunks(rows, columns):
    chunks = (op.Div(op.Add(positions, 10), 50) for positions in (rows, columns))
    return op.And(forms.causal(rows, columns), op.Equal(*chunks))


def logarithmic_bias(rows, columns):
    distance = op.Cast(op.Abs(op.Sub(rows, columns)), to=FLOAT)
    return op.Where(forms.causal(rows, columns), op.Neg(op.Log(op.Add(distance, 1.0))), -1e9)


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (lambda rows, columns: op.GreaterOrEqual(op.Add(rows, columns), 0), "not causal"),
        (in_shifted_chunks, "nor causal chunks"),
        (logarithmic_bias, "not ALiBi"),
    ],
)
def test_masks_that_the_op_does_not_have(mask, cause, tmp_path):
    message = refusal(forms.decoder(tmp_path, forms.masked(mask)), tmp_path)
    assert cause in message and "layer 0" in message and "--layout concat" in message


def test_shifted_chunks_in_a_graph_of_one_token_a_step(tmp_path):
    path = forms.decoder(tmp_path, forms.masked(in_shifted_chunks), forms.Parts(new=1))
    assert "nor causal chunks" in refusal(path, tmp_path, kv=KVSpecOptions(1, 198))


def test_scores_scaled_only_at_late_positions(tmp_path):
    def scale(parts):
        return op.Max(op.Div(op.Cast(parts.grid()[0], to=FLOAT), 1100.0), 0.1)

    path = forms.decoder(tmp_path, forms.written_out(scale=scale))
    assert "scaled by the position" in refusal(path, tmp_path)


@pytest.mark.parametrize("layout", ["paged", "concat"])
def test_a_cropped_present_with_no_window(layout, tmp_path):
    path = forms.decoder(tmp_path, forms.written_out(keep=110))
    assert "--past-len 109" in refusal(path, tmp_path, layout=layout)
    assert_logits(
        built(path, tmp_path, kv=KVSpecOptions(3, 109), layout=layout), source_logits(path)
    )


@pytest.mark.parametrize(
    ("dtype", "rows", "cause"), [(INT64, "new", "holds integers"), (FLOAT, 1, "no row for each")]
)
def test_4d_masks_that_cannot_be_fed(dtype, rows, cause, tmp_path):
    parts = forms.Parts()
    parts.extra.append(ir.val("pairs", dtype, ["batch", 1, rows, "total"]))

    def mask(*grid):
        return op.And(forms.causal(*grid), op.Not(op.Cast(parts.extra[0], to=BOOL)))

    path = forms.decoder(tmp_path, forms.masked(mask), parts)
    assert cause in refusal(path, tmp_path, layout="concat")


def scaled_by_length(parts, x):
    return op.Mul(x, op.Log(op.Cast(op.Shape(parts.mask, start=1), to=FLOAT)))


@pytest.mark.parametrize(
    ("between", "cause"),
    [
        (lambda parts, x: op.CumSum(x, 1), "CumSum"),
        (lambda parts, x: op.Sub(x, op.ReduceMean(x, [1])), "mixes tokens"),
        (scaled_by_length, "depends on the length"),
    ],
)
def test_ops_that_mix_tokens(between, cause, tmp_path):
    path = forms.decoder(tmp_path, forms.masked(forms.causal), between=between)
    assert cause in refusal(path, tmp_path)


def test_longrope_builds_only_up_to_its_switch(tmp_path):
    factors = {"short_factor": [1.0] * 16, "long_factor": [3.0] * 16}
    config = {"original_max_position_embeddings": 80}
    config["rope_parameters"] = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    model = tiny_model("phi3", **config)
    message = refusal(model, tmp_path, follow="graph")
    assert "--past-len 79" in message and "--long-rope" in message
    bundle = built(model, tmp_path, kv=KVSpecOptions(3, 79))
    assert_logits(bundle, transformers_logits("phi3", **config))


def test_a_rotary_switch_that_the_exporter_dropped(tmp_path):
    path = forms.decoder(tmp_path, forms.standard_with_past)
    config = {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "--past-len 63" in refusal(path, tmp_path)


@pytest.mark.parametrize(
    ("family", "dropped", "word"),
    [
        ("mistral", {"sliding_window": None}, "window"),
        ("gemma2", {"attn_logit_softcapping": None}, "softcap"),
    ],
)
def test_config_and_graph_disagree(family, dropped, word, tmp_path):
    folder = shutil.copytree(tiny_model(family, **dropped), tmp_path / "model")
    shutil.copy(tiny_checkpoint(family) / "config.json", folder)
    for layout in ("paged", "concat"):
        message = refusal(folder, tmp_path, layout=layout)
        assert word in message and "--follow config" in message and "--follow graph" in message
    bundle = built(folder, tmp_path, follow="config", verify=True)
    assert_logits(bundle, transformers_logits(family))
    assert_logits(built(folder, tmp_path, follow="graph"), source_logits(folder / "model.onnx"))


def test_a_dropped_window_beyond_the_range_does_not_matter(tmp_path):
    path = forms.decoder(tmp_path, forms.masked(forms.causal))
    (tmp_path / "config.json").write_text('{"sliding_window": 128}')
    assert built(path, tmp_path).manifest.layers[0].window is None


def test_a_range_beyond_the_position_table(tmp_path):
    path = forms.decoder(tmp_path, forms.group_query(rotary=32))
    message = refusal(path, tmp_path, kv=KVSpecOptions(1, forms.POSITIONS))
    assert f"--past-len {forms.POSITIONS - 1}" in message
    assert built(path, tmp_path, kv=None).manifest.limits.max_seq_len == forms.POSITIONS


def test_a_wrong_rewrite_fails_the_build(tmp_path, monkeypatch):
    right = run.run_uncached
    monkeypatch.setattr(run, "run_uncached", lambda op, qkv: right(op, [1.1 * qkv[0], *qkv[1:]]))
    assert "differ from the source" in refusal(tiny_model(), tmp_path)


def test_an_unknown_option_of_a_fused_op(tmp_path):
    path = forms.decoder(tmp_path, forms.group_query(novelty=1))
    assert "attribute novelty" in refusal(path, tmp_path)


@pytest.mark.parametrize("name", ["Novelty", "QMoE"])
def test_an_unknown_op_or_one_without_its_inputs(name, tmp_path):
    path = forms.decoder(
        tmp_path,
        forms.standard_with_past,
        between=lambda _, x: getattr(op, name)(x, domain=forms.ORT),
    )
    assert name in refusal(path, tmp_path)


def test_state_that_is_no_kv_cache(tmp_path):
    parts = forms.Parts()
    parts.extra.append(ir.val("state", FLOAT, ["batch", 3, 1, 1]))
    path = forms.decoder(
        tmp_path,
        forms.standard_with_past,
        parts,
        between=lambda parts, x: op.Add(x, op.ReduceSum(parts.extra[0], keepdims=0)),
    )
    assert "'state'" in refusal(path, tmp_path)


def test_no_cache(tmp_path):
    def cacheless(parts, q, k, v, *past):
        return op.Attention(q, k, v, q_num_heads=4, kv_num_heads=2, is_causal=1), k, v

    assert "no KV cache" in refusal(forms.decoder(tmp_path, cacheless), tmp_path)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model.onnx", lambda data: data[: len(data) // 2], "truncated"),
        ("model.onnx", lambda data: b"", "truncated"),
        ("model.onnx", lambda data: POINTER, "LFS"),
        ("model.onnx.data", lambda data: data[:-100], "truncated"),
        ("model.onnx.data", lambda data: POINTER, "LFS"),
        ("model.onnx.data", None, "missing"),
    ],
)
def test_damaged_files(name, damage, cause, tmp_path):
    path, file = forms.decoder(tmp_path, forms.standard_with_past), tmp_path / name
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    message = refusal(path, tmp_path)
    assert cause in message and name in message


@pytest.mark.parametrize("by_link", [False, True])
def test_weights_outside_the_folder(by_link, tmp_path):
    path = forms.decoder(tmp_path / "model", forms.standard_with_past)
    outside = (tmp_path / "model/model.onnx.data").rename(tmp_path / "weights")
    if by_link:
        (tmp_path / "model/model.onnx.data").symlink_to(outside)
    else:
        model = onnx.load(path, load_external_data=False)
        for entry in (e for t in model.graph.initializer for e in t.external_data):
            entry.value = "../weights" if entry.key == "location" else entry.value
        path.write_bytes(model.SerializeToString())
    assert "outside the model's folder" in refusal(path, tmp_path)


def test_symbolic_head_sizes_are_resolved(tmp_path):
    model = onnx.load(forms.decoder(tmp_path, forms.group_query(packed=True)))
    for value in model.graph.input[-4:]:
        for axis in (1, 3):
            value.type.tensor_type.shape.dim[axis].dim_param = f"{value.name}_{axis}"
    onnx.save(model, tmp_path / "symbolic.onnx")
    kv = KVSpecOptions(batch=4, past_len_min=1, past_len_opt=8, past_len_max=64)
    specs = generate_kv_input_specs(tmp_path / "symbolic.onnx", kv)
    assert list(specs) == ["d0", "e0", "d1", "e1"]
    shapes = {(spec.min, spec.opt, spec.max) for spec in specs.values()}
    assert shapes == {((4, 2, 1, 32), (4, 2, 8, 32), (4, 2, 64, 32))}


def test_detection_and_rewrite_read_no_weights(tmp_path, monkeypatch):
    from clikart_builder.layouts.analysis import analyze
    from clikart_builder.sources.find import resolve

    source = resolve(tiny_model("gemma2"))
    monkeypatch.setattr(np, "memmap", lambda *_, **__: pytest.fail("a weight was read"))
    assert len(analyze(source, BuildOptions()).ops) == 2


@pytest.mark.parametrize(
    "options", [{"layout": "ring"}, {"dtype": "int8"}, {"follow": "both"}, {"kv": 128}]
)
def test_bad_options(options, tmp_path):
    assert next(iter(options)) in refusal(tiny_model(), tmp_path, **options)
