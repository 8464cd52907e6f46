"""`clikart_plugins`' public names, through the sample that uses them."""

import runpy
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from clikart_plugins import AttentionPlugins, ClikartError
from clikart_trt import KVCache, LayerSpec
from clikart_trt.backends import host
from clikart_trt.backends.tensorrt.library import load_library
from tests.support import double
from tests.support.double import network

SAMPLE = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "samples/own_network.py"))
ROUNDING = 1e-2


@pytest.fixture
def library(monkeypatch):
    double.install(monkeypatch)
    return load_library(host.TENSORRT)


def test_the_sample_equals_pytorch_on_the_double(library):
    assert SAMPLE.run(library.trt, library.logger, "cpu", 0) < ROUNDING


@pytest.mark.gpu
@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.tensorrt)])
def test_the_sample_equals_pytorch_on_a_gpu(monkeypatch, real):
    if not real:
        double.install(monkeypatch, device="cuda")
    library = load_library(host.TENSORRT)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert SAMPLE.run(library.trt, library.logger, "cuda", stream.cuda_stream) < ROUNDING


def test_a_plan_a_cache_or_a_size_that_does_not_belong_is_refused(library):
    trt, (layer,) = library.trt, SAMPLE.LAYERS
    weights = [np.zeros((SAMPLE.HIDDEN, heads * SAMPLE.SIZE), np.float16) for heads in (4, 2, 2)]
    plan, runtime = SAMPLE.build_plan(trt, library.logger, weights), trt.Runtime(library.logger)
    with pytest.raises(ClikartError, match="Layer 0 of the engine"):
        AttentionPlugins(trt, [type(layer)(**vars(layer) | {"window": 5})]).deserialize(
            runtime, plan
        )
    attention = AttentionPlugins(trt, [layer])
    context = attention.deserialize(runtime, plan).create_execution_context()
    larger, sizes = KVCache(attention.cache_layers, 9, 128), {"dtype": torch.half, "max_tokens": 8}
    step = larger.prepare_step([larger.add_sequence()], [1])
    with pytest.raises(ClikartError, match="Call `attach` first"):
        attention.execute(context, step, 0)
    with pytest.raises(ClikartError, match="other layers"):
        attention.attach(KVCache([LayerSpec(kv_heads=1, head_dim=8)], 4, 128), **sizes)
    attention.attach(larger, **sizes)
    with pytest.raises(ClikartError, match="profile does not take cu_seqlens_q"):
        attention.execute(context, step, 0)


@pytest.mark.rtx
def test_the_doubles_layers_are_in_the_real_bindings():
    real = import_module("tensorrt_rtx")
    kinds = {"INetworkDefinition": network.HandMade, "IShuffleLayer": network.IShuffleLayer}
    for name, kind in kinds.items():
        absent = {n for n in dir(kind) if n[0] != "_" and not hasattr(getattr(real, name), n)}
        assert absent <= {"add_plugin_v3"}  # TensorRT-RTX has no plugins.


def test_the_public_names_load_on_first_use():
    code = (
        "import sys, clikart_plugins as p; p.ClikartError; print(p.__all__, 'torch' in sys.modules)"
    )
    out = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "AttentionPlugins" in out and out.split()[-1] == "False"
