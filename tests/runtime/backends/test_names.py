"""Every TensorRT name that we use, or that the double has, is in the real bindings.

Full TensorRT is checked where it is installed. Elsewhere tensorrt-lean stands for its runtime, and
TensorRT-RTX, whose bindings come from the same source, for its builder and parser.
"""

import ast
import inspect
from enum import EnumType
from importlib import import_module

import pytest

from clikart_builder.targets import plan as engines
from clikart_plugins.ops import AttentionParams
from clikart_plugins.tensorrt import plugin
from clikart_trt.backends import host
from clikart_trt.backends.tensorrt import engines as engine
from clikart_trt.backends.tensorrt import library
from tests.support import double
from tests.support.double import builder, plugin_api, runtime

# For each module that calls TensorRT, the class of each variable that holds one of its objects.
VARIABLES = {
    engines: {
        "builder": "Builder",
        "config": "IBuilderConfig",
        "error": "ParserError",
        "network": "INetworkDefinition",
        "parser": "OnnxParser",
        "ranges": "IOptimizationProfile",
        "tensor": "ITensor",
        "timings": "ITimingCache",
    },
    engine: {
        "config": "IRuntimeConfig",
        "plan": "ICudaEngine",
        "runtime": "Runtime",
        "self._context": "IExecutionContext",
        "self.cache": "IRuntimeCache",
    },
    library: {},
    plugin: {"desc": "PluginTensorDesc", "field": "PluginField"},
}
RTX_ONLY = (
    "BuilderFlag.REQUIRE_USER_ALLOCATION",
    "ComputeCapability",
    "DynamicShapesKernelSpecializationStrategy",
    "IBuilderConfig.num_compute_capabilities",
    "IBuilderConfig.set_compute_capability",
    "IExecutionContext.is_stream_capturable",
    "IRuntimeCache",
    "IRuntimeConfig.create_runtime_cache",
    "IRuntimeConfig.dynamic_shapes_kernel_specialization_strategy",
    "IRuntimeConfig.set_runtime_cache",
)


def used_names():
    names = {f"ComputeCapability.SM{sm}" for sm in host.RTX_TARGETS}
    names |= {f"DataType.{name}" for name in engine.DTYPES}
    names |= {f"PluginFieldType.{name.upper()}" for name in AttentionParams.attributes.values()}
    for module, variables in VARIABLES.items():
        for node in ast.walk(ast.parse(inspect.getsource(module))):
            if isinstance(node, ast.Attribute) and not node.attr.startswith("__"):
                owner = ast.unparse(node.value)
                _, marker, path = f".{owner}.{node.attr}".rpartition(".trt.")
                if marker and "(" not in path:
                    names.add(path)
                elif owner in variables:
                    names.add(f"{variables[owner]}.{node.attr}")
    return names


def double_names(rtx):
    trt = double.module(host.RTX if rtx else host.TENSORRT, False)
    names = set()
    for name, value in vars(trt).items():
        if not name.startswith("_"):
            members = value.__members__ if isinstance(value, EnumType) else ()
            names |= {name, *(f"{name}.{member}" for member in members)}
    for module in (builder, plugin_api, runtime):
        for name, kind in vars(module).items():
            own = inspect.isclass(kind) and kind.__module__ == module.__name__
            if own and not isinstance(kind, EnumType) and (rtx or not name.startswith("Rtx")):
                public = [member for member in dir(kind) if not member.startswith("_")]
                names |= {f"{name.removeprefix('Rtx')}.{member}" for member in public}
    return {name for name in names if rtx or not name.startswith("IRuntimeCache")}


def missing(names, *modules):
    """Each name is looked for in the first of `modules` that has its class."""

    def exists(name):
        first, *rest = name.split(".")
        found = next((getattr(module, first) for module in modules if hasattr(module, first)), None)
        for part in rest:
            found = getattr(found, part, None)
        return found is not None

    return sorted(name for name in names if not exists(name))


def test_the_scan_finds_names_of_every_kind():
    assert used_names() >= {
        "Builder.build_serialized_network_to_stream",
        "ExecutionContextAllocationStrategy.USER_MANAGED",
        "IExecutionContext.execute_async_v3",
        "IPluginV3OneRuntime",
        "ILogger.Severity.INTERNAL_ERROR",
    }
    assert "IExecutionContext.is_stream_capturable" in double_names(True) - double_names(False)


@pytest.mark.rtx
def test_tensorrt_rtx():
    assert missing(used_names() | double_names(rtx=True), import_module("tensorrt_rtx")) == []


@pytest.mark.parametrize(
    "modules",
    [
        pytest.param(["tensorrt"], marks=pytest.mark.tensorrt),
        pytest.param(["tensorrt_lean", "tensorrt_rtx"], marks=[pytest.mark.lean, pytest.mark.rtx]),
    ],
    ids="+".join,
)
def test_full_tensorrt(modules):
    names = {name for name in used_names() if not name.startswith(RTX_ONLY)}
    assert missing(names | double_names(rtx=False), *map(import_module, modules)) == []
