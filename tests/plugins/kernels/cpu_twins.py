"""What the `gpu` tests do, with the shim for a GPU. `test_gpu_check.py` runs it on a bare host."""

from functools import partial
from importlib import import_module

import pytest

from clikart_trt.backends import host
from tests.runtime.backends import test_models, test_tensorrt
from tests.support import double, toy
from tests.support.double import memory
from tests.support.models import tiny_model


@pytest.mark.parametrize("name", ["pydantic", "platformdirs", "polygraphy", "tensorrt_lean"])
def test_the_host_is_bare(name):
    with pytest.raises(ImportError):
        import_module(name)


@pytest.mark.parametrize(("backend", "piecewise"), test_tensorrt.FORMS)
def test_generating_with_kernels_and_graphs(tmp_path, monkeypatch, backend, piecewise):
    double.install(monkeypatch)
    memory.imitate_capture(monkeypatch)
    bundle = toy.bundle(tmp_path, backend, piecewise=piecewise)
    test_tensorrt.assert_runs_with_graphs(bundle, "float16")


@pytest.mark.parametrize("layout", ["paged", "concat"])
def test_exporting_building_and_stepping(tmp_path, monkeypatch, layout):
    # A model that no other test has exported already.
    monkeypatch.setattr(test_models, "tiny_model", partial(tiny_model, num_hidden_layers=1))
    double.install(monkeypatch)
    options = {"verify": False, "cuda_graphs": False}
    test_models.assert_equals_the_cpu(tmp_path, host.TENSORRT, "llama", layout, **options)
