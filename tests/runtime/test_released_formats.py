"""What release 0.1.0 wrote opens whole.

The archive holds its paged and concat bundles of a tiny Mistral with a window and heads of 6, a
sequence that it saved after 39 of `TOKENS`, transformers' logits after all of them, and the
checkpoint.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from clikart_builder import build
from clikart_trt import ClikartError, Runtime, SamplingParams
from clikart_trt.bundle import Bundle
from clikart_trt.bundle.formats import read_manifest
from tests.support import cli

FIXTURES = Path(__file__).parent / "fixtures"
TOKENS = list(range(40, 80))


@pytest.fixture
def old(tmp_path):
    with tarfile.open(FIXTURES / "bundles-v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("layout", ["paged", "concat"])
def test_a_bundle_runs_generates_and_is_inspected(old, layout):
    Bundle.open(old / layout).check()
    runtime, wanted = Runtime.load(old / layout), np.load(old / "logits.npy")
    handle = runtime.cache.add_sequence()
    assert runtime.step([handle], [TOKENS])[0].numpy() == pytest.approx(wanted, abs=1e-4)
    assert runtime.cache.snapshot(handle).layers[0].read()[0].shape[-1] == 6
    params = SamplingParams(max_tokens=1, temperature=0)
    (completion,) = runtime.generate(runtime.tokenizer.decode(TOKENS), params)
    assert completion.token_ids == [wanted.argmax()]
    assert json.loads(cli.run("inspect", old / layout, "--json").out)["layout"] == layout


def test_a_saved_sequence_goes_on(old):
    runtime = Runtime.load(old / "paged")
    logits = runtime.step([runtime.cache.load(old / "sequence.safetensors")], [TOKENS[-1:]])
    assert logits[0].numpy() == pytest.approx(np.load(old / "logits.npy"), abs=1e-4)


def test_a_saved_sequence_goes_on_in_a_rebuilt_bundle_and_in_no_other_model(old):
    def rebuilt():
        options = {"batch": 2, "backend": "onnxruntime", "progress": False}
        return Runtime.load(build(old / "checkpoint", old / "paged", **options))

    runtime = rebuilt()
    logits = runtime.step([runtime.cache.load(old / "sequence.safetensors")], [TOKENS[-1:]])
    assert logits[0].numpy() == pytest.approx(np.load(old / "logits.npy"), abs=1e-4)

    weights = load_file(file := old / "checkpoint/model.safetensors")
    weights["model.layers.1.self_attn.v_proj.weight"] *= 1.02
    save_file(weights, file, {"format": "pt"})
    other = rebuilt()
    with pytest.raises(ClikartError, match="another model"):
        other.cache.load(old / "sequence.safetensors")
    assert other.cache.stats().sequences == 0


def test_a_plan_with_plugins_gets_the_index_inputs_that_it_was_built_with():
    data = json.loads((FIXTURES / "manifest-v1.json").read_text())
    artifact = next(iter(data["artifacts"].values()))
    data["artifacts"] = {"tensorrt": artifact | {"files": artifact["files"][:1]}}
    manifest = read_manifest(json.dumps(data))
    assert set(manifest.artifacts["tensorrt"].program.inputs) == set(data["profiles"][0]["inputs"])
