"""A test double of TensorRT and TensorRT-RTX, for hosts where they cannot run.

It has only names that the real bindings have, and refuses what NVIDIA's headers forbid: shapes
outside the profile, misaligned, freed or short buffers, and reshaping a captured context. It runs
dense layers on onnxruntime or torch with their 16-bit rounding, and attention through the real
plugin. What passes here has been checked against our reading of TensorRT, not against TensorRT.
"""

from enum import IntEnum
from functools import cache
from importlib.util import find_spec
from types import ModuleType

from clikart_plugins.ops import AttentionParams
from clikart_plugins.ops.executors import IMPLEMENTATIONS
from clikart_trt.backends import host
from clikart_trt.backends.tensorrt import library
from clikart_trt.generation import sampling
from tests.shim import ShimAttention, ShimLauncher
from tests.support.double import builder, memory, network, plugin_api, runtime

GPU = host.Gpu("Test double", 89, 24 << 30)
VERSION = "0.0.double"


class ILogger:
    Severity = IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)


@cache
def module(backend, real_plugin_classes=True):
    """The double of a backend's module. Its plugin classes are tensorrt-lean's where that is."""
    rtx = backend == host.RTX
    trt = ModuleType(f"{host.MODULES[backend]}_double")
    trt.__version__ = VERSION
    trt.ILogger, trt._network = ILogger, network.HandMade
    if real_plugin_classes and not rtx and find_spec("tensorrt_lean"):
        vars(trt).update(plugin_api.from_lean())
    else:
        vars(trt).update(plugin_api.stand_ins())
    vars(trt).update(builder.names(trt, rtx), **runtime.names(trt, rtx))
    return trt


def install(monkeypatch, device="cpu", real_plugin_classes=True):
    """Makes both TensorRT backends build and run on the double, with their tensors on `device`.

    On the CPU, attention and sampling are the kernels' source on the shim.
    """
    doubles = {name: module(key, real_plugin_classes) for key, name in host.MODULES.items()}
    monkeypatch.setattr(library, "import_module", doubles.__getitem__)
    monkeypatch.setattr("clikart_builder.targets.plans.PIECES_PER_BUILD", 10**6)  # in this process
    pretend_host(monkeypatch, GPU.sm, host.BACKENDS)
    monkeypatch.setattr(host, "device_for", lambda name: "cpu" if name == host.CPU else device)
    monkeypatch.setattr(runtime, "DEVICE", device)
    memory.watch(monkeypatch)
    if device == "cpu":
        on_shim = IMPLEMENTATIONS[AttentionParams]._replace(kernel=ShimAttention)
        monkeypatch.setitem(IMPLEMENTATIONS, AttentionParams, on_shim)
        monkeypatch.setattr(sampling, "launcher_for", lambda device: ShimLauncher())


def pretend_host(monkeypatch, sm, installed):
    """A host with these TensorRT backends, and a GPU of this compute capability or with none."""
    monkeypatch.setattr(host, "installed", lambda backend: backend in (*installed, host.CPU))
    monkeypatch.setattr(host, "current_gpu", lambda: sm and GPU._replace(sm=sm))
    monkeypatch.setattr(host, "driver_version", lambda: sm and 13000)
