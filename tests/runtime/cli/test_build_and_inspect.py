"""`build` and `inspect`, and what all commands share."""

import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields

import pytest

import clikart_builder
from clikart_builder.options import BuildOptions
from clikart_trt import KVSpecOptions
from clikart_trt.bundle import Bundle
from tests.support import cli
from tests.support.models import tiny_bundle, tiny_model


@pytest.fixture
def built_with(monkeypatch):
    """The keyword arguments that `build` gets for some flags."""
    calls = []
    names = {option.name for option in fields(BuildOptions)}
    monkeypatch.setattr(clikart_builder, "build", lambda *_, **options: calls.append(options))

    def run(*flags):
        assert cli.run("build", "model", "-o", "out", *flags).status == 0
        assert calls[-1].keys() <= names
        return calls[-1]

    run.names = names
    return run


def past(batch, low, opt, high):
    return KVSpecOptions(batch=batch, past_len_min=low, past_len_opt=opt, past_len_max=high)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "clikart_trt", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert not imported & {"torch", "numpy", "transformers", "fastapi", "rich", "clikart_builder"}
    for name in ("inspect", "build", "verify", "generate", "serve", "bench", "doctor"):
        assert f"\n  {name} " in result.stdout


def test_build_has_a_flag_for_every_option(built_with):
    given = built_with("--past-len", "9").keys() | built_with("--batch", "2").keys()
    assert given == built_with.names


def test_ranges_pair_up(built_with):
    assert built_with("--past-len", "9")["kv"] == [past(8, 0, 9, 9)]
    flags = ["--batch", "2", "--past-len", "1:2:3", "--past-len", "7"]
    assert built_with(*flags)["kv"] == [past(2, 1, 2, 3), past(2, 0, 7, 7)]
    assert built_with(*flags, "--batch", "5")["kv"] == [past(2, 1, 2, 3), past(5, 0, 7, 7)]
    assert built_with("--shape-value", "a=b=1:2:3")["shape_values"] == {"a=b": (1, 2, 3)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--past-len", "1k"], "not '1k'"),
        (["--past-len", "1:2"], "MIN:OPT:MAX"),
        (["--past-len", "5:2:9"], "min <= opt"),
        (["--batch", "0"], "at least 1"),
        (["--batch", "1", "--batch", "2"], "in pairs"),
        (["--shape-value", "1:2:3"], "NAME="),
        (["--layout", "ring"], "ring"),
        (["--backend", "tvm"], "no backend 'tvm'"),
    ],
)
def test_a_bad_flag_gets_one_line(tmp_path, flags, message):
    refusal = cli.refusal("build", tiny_model(), "-o", tmp_path / "out", *flags)
    assert message in refusal
    assert refusal.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_the_rebuild_command_makes_the_same_bundle(tmp_path):
    out = tmp_path / "it's a bundle"
    flags = ["--batch", "3", "--layout", "continuous", "--backend", "onnxruntime"]
    status, _, err = cli.run("build", tiny_model(), "-o", out, *flags)
    assert status == 0
    assert "Memory estimate" in err
    first = Bundle.open(out)
    assert (first.manifest.limits.max_sequences, first.manifest.limits.max_seq_len) == (3, 1024)
    assert cli.run(*shlex.split(first.rebuild_command)[1:], "--quiet") == (0, "", "")
    assert Bundle.open(out).manifest == first.manifest


def test_a_model_and_its_bundle_are_described_alike():
    flags = ["--batch", "8", "--past-len", "0:32:255"]
    model = json.loads(cli.run("inspect", tiny_model("gemma2"), "--json", *flags).out)
    bundle = json.loads(cli.run("inspect", tiny_bundle("gemma2"), "--json").out)
    for key in ("kv_inputs", "layers", "kv_bytes_per_token", "limits", "profiles"):
        assert model[key] == bundle[key]
    assert [layer["window"] for layer in model["layers"]] == [24, None]
    assert model["kv_bytes_per_token"]["16-bit"] == 2 * 2 * 2 * 32 * 2
    assert list(bundle["backends"]) == ["onnxruntime"]
    assert bundle["cost"] == {}


@pytest.mark.rtx
def test_inspect_shows_what_the_plans_cost():
    bundle = tiny_bundle(backend="tensorrt-rtx")
    cost = Bundle.open(bundle).manifest.artifacts["tensorrt-rtx"].cost
    assert json.loads(cli.run("inspect", bundle, "--json").out)["cost"] == {
        "tensorrt-rtx": {
            "weight_bytes": cost.weight_bytes,
            "scratch_bytes": cost.scratch_bytes,
            "kernels_per_step": cost.kernels_per_step,
        }
    }
    row = f"{cost.weight_bytes / 1e3:.1f} kB {cost.scratch_bytes / 1e6:.1f} MB"
    shown = " ".join(cli.run("inspect", bundle).out.split())
    assert f"tensorrt-rtx {row} {cost.kernels_per_step}" in shown


def test_inspect_explains_each_layer_and_keeps_names_as_text(tmp_path):
    folder = shutil.copytree(tiny_model("gemma2"), tmp_path / "[red]:smile:")
    out = cli.run("inspect", folder).out
    for text in ("[red]:smile:", "window 24, softcap 4", "512 bytes per token", "1: decode"):
        assert text in out


def test_inspect_explains_what_build_would_refuse(tmp_path):
    folder = shutil.copytree(tiny_model("mistral"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"sliding_window": 12}))
    status, out, _ = cli.run("inspect", folder)
    assert status == 0
    assert "Shown with --follow graph" in out


def test_a_models_profiles_print_as_flags_for_its_own_inputs():
    flags = [tiny_model(), "--batch", "2", "--past-len", "0:8:31"]
    trtexec = shlex.split(cli.run("inspect", *flags, "--trtexec").out)
    assert trtexec[0] == "--profile=0"
    assert "past_key_values.1.value:2x2x31x32" in trtexec[3]
    polygraphy = shlex.split(cli.run("inspect", *flags, "--polygraphy").out)
    assert "past_key_values.0.key:[2,2,8,32]" in polygraphy


def test_a_bundles_range_cannot_be_changed_by_inspect():
    assert "fixed" in cli.refusal("inspect", tiny_bundle(), "--batch", "2")
