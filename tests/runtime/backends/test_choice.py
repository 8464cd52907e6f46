from pathlib import Path

import pytest
import torch

from clikart_trt import ClikartError
from clikart_trt.backends import host
from clikart_trt.backends.choice import choose_backend
from clikart_trt.backends.host import CPU, RTX, TENSORRT, device_for
from clikart_trt.backends.tensorrt import library
from clikart_trt.bundle import Bundle
from clikart_trt.bundle.manifest import Artifact, Manifest
from tests.support import double

pytestmark = pytest.mark.usefixtures("on_double")
REBUILD = "Rebuild them: clikart-trt build 'my model.onnx' -o /bundle --batch 2"


def bundle(*backends, version=double.VERSION):
    artifacts = {
        name: Artifact(
            program=None,
            dtype="float16",
            attention_dtype="float16",
            tensorrt_version=version,
            gpu="sm_89" if name == TENSORRT else None,
        )
        for name in backends
    }
    unused = dict.fromkeys(["fingerprint", "layout", "kv", "limits", "profiles", "signature"])
    options = {"source": "my model.onnx", "build_options": ("--batch", "2"), "ops": ()}
    return Bundle(Path("/bundle"), Manifest(artifacts=artifacts, **unused, **options))


@pytest.mark.parametrize(
    ("built", "asked", "sm", "installed", "chosen"),
    [
        ([RTX, CPU], "auto", None, [RTX], CPU),
        ([RTX, CPU], "auto", None, [], CPU),
        ([RTX, CPU], "auto", 86, [RTX], RTX),
        ([RTX, CPU], CPU, 90, [], CPU),
        ([CPU], "auto", 89, [TENSORRT], CPU),
        ([RTX, TENSORRT], "auto", 89, [RTX, TENSORRT], TENSORRT),
        ([RTX, TENSORRT], "auto", 120, [RTX, TENSORRT], RTX),
        ([RTX, TENSORRT], RTX, 89, [RTX, TENSORRT], RTX),
    ],
)
def test_choice(monkeypatch, built, asked, sm, installed, chosen):
    double.pretend_host(monkeypatch, sm, installed)
    assert choose_backend(bundle(*built), asked) == chosen


@pytest.mark.parametrize(
    ("built", "asked", "sm", "installed", "cause"),
    [
        ([RTX, CPU], "auto", 89, [], r"(?s)pip install 'tensorrt-rtx.*pass --backend onnxruntime"),
        ([RTX, CPU], "auto", 90, [RTX], r"does not support.*sm_90.*pip install 'tensorrt>"),
        ([RTX, CPU], RTX, None, [RTX], "needs an NVIDIA GPU"),
        ([RTX], "auto", None, [RTX], "(?s)needs an NVIDIA GPU.*build with --backend onnxruntime"),
        ([TENSORRT], "auto", 90, [TENSORRT], f"built for sm_89.*sm_90.*{REBUILD}"),
        ([TENSORRT], "auto", 75, [TENSORRT], "compute capability 8.0 or later.*sm_75"),
        ([CPU], RTX, 89, [RTX], "built for onnxruntime, not for tensorrt-rtx"),
        ([CPU], "cuda", None, [], "no backend 'cuda'"),
    ],
)
def test_refusals(monkeypatch, built, asked, sm, installed, cause):
    double.pretend_host(monkeypatch, sm, installed)
    with pytest.raises(ClikartError, match=cause):
        choose_backend(bundle(*built), asked)


@pytest.mark.parametrize("backend", [TENSORRT, RTX])
def test_a_plan_from_another_tensorrt_gets_the_command_that_rebuilds_it(backend):
    with pytest.raises(ClikartError, match=f"with {backend} 9.9, and .* is installed. {REBUILD}"):
        choose_backend(bundle(backend, CPU, version="9.9"))


def test_a_gpu_that_torch_cannot_see_is_no_reason_to_take_the_cpu(monkeypatch):
    monkeypatch.setattr(host, "current_gpu", lambda: None)
    with pytest.raises(ClikartError, match="the installed torch cannot use it"):
        choose_backend(bundle(RTX, CPU))


def test_a_broken_installation_is_named(monkeypatch):
    def import_module(name):
        raise ImportError("libnvinfer.so.11: cannot open shared object file")

    monkeypatch.setattr(library, "import_module", import_module)
    with pytest.raises(ClikartError, match="tensorrt is installed, but does not load: libnvinfer"):
        choose_backend(bundle(TENSORRT))


def test_the_device_names_the_loading_threads_gpu(monkeypatch):
    """A bare "cuda" would be GPU 0 on the server's thread."""
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert (device_for(TENSORRT), device_for(CPU)) == ("cuda:3", "cpu")
