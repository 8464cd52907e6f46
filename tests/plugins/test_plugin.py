"""The plugin and its creator on tensorrt-lean's real classes and registry."""

import gc
from types import ModuleType

import numpy as np
import onnx
import pytest
import torch

from clikart_plugins.ops.attention.kernel import KernelAttention
from clikart_plugins.ops.attention.params import AttentionParams
from clikart_plugins.ops.attention.reference import plain_attention
from clikart_plugins.ops.base import DOMAIN
from clikart_plugins.ops.executors import Executors
from clikart_plugins.tensorrt.host import PluginHost, field_types
from clikart_plugins.tensorrt.inputs import INDEX_FIELDS
from clikart_plugins.tensorrt.plugin import register
from clikart_trt import ClikartError, KVCache, LayerSpec
from clikart_trt.backends import host
from tests.shim import ShimAttention
from tests.support import double, toy
from tests.support.double import plugin_api


@pytest.fixture
def trt():
    """tensorrt-lean has no builder, so the double's makes the calls, on lean's classes."""
    module = double.module(host.TENSORRT, True)
    register(module)
    return module


def plugin_nodes(folder, layout="paged"):
    (path,) = toy.write_graphs(folder, layout, piecewise=False)
    model = onnx.load(path)
    onnx.checker.check_model(model)
    return [node for node in model.graph.node if node.op_type == AttentionParams.op_type]


def built(trt, node):
    indices = len(node.input) - 3
    types = [trt.DataType.HALF] * 3 + [trt.DataType.INT32] * indices
    shapes = [(-1, 2, 32)] * 3 + [(-1,)] * indices
    return plugin_api.build(trt, plugin_api.parse(trt, node), types, shapes)


def assert_life_cycle_attends(trt, folder, layout, device, attention_class):
    """Parses, builds, serializes and loads each layer's plugin, and then runs two steps."""
    saved = [built(trt, node) for node in plugin_nodes(folder, layout)]
    specs = [
        LayerSpec(kv_heads=p.kv_heads, head_dim=p.head_dim, layout=layout, window=p.window)
        for p in toy.LAYERS
    ]
    cache = KVCache(specs, max_sequences=2, max_seq_len=64, device=device, dtype=torch.float16)
    options = {"dtype": torch.float16, "replaced": {AttentionParams: attention_class}}
    attention = Executors(toy.LAYERS, cache.pools, kernels=True, max_tokens=40, **options)
    lender = PluginHost(toy.LAYERS)
    lender.lend(attention)
    with lender.adopting():
        loaded = [plugin_api.load(trt, fields) for fields in saved]
    plugins = [plugin.attach_to_context(None) for plugin in loaded]
    del loaded
    gc.collect()

    torch.manual_seed(0)
    qkv = [
        [torch.randn(40, heads, p.head_dim).half() for heads in (p.heads, p.kv_heads, p.kv_heads)]
        for p in toy.LAYERS
    ]
    handle = cache.add_sequence()
    stream = torch.cuda.current_stream().cuda_stream if device == "cuda" else 0
    for start, stop in ((0, 39), (39, 40)):
        attention.plan(cache.prepare_step([handle], [stop - start]))
        with lender.executing():
            for plugin, params, pool, whole in zip(
                plugins, toy.LAYERS, cache.pools, qkv, strict=True
            ):
                inputs = [tensor[start:stop].to(device) for tensor in whole]
                inputs += [getattr(pool.indices, field) for field in INDEX_FIELDS[layout]]
                out = torch.full_like(inputs[0], torch.nan)
                descs = [plugin_api.describe(None, tensor.shape) for tensor in inputs]
                addresses = [tensor.data_ptr() for tensor in inputs]
                plugin.on_shape_change(descs, descs[:1])
                plugin.enqueue(descs, descs[:1], addresses, [out.data_ptr()], 0, stream)
                q, k, v = (tensor[:stop].float() for tensor in whole)
                wanted = plain_attention(params, q[start:], k, v)
                torch.testing.assert_close(out.float().cpu(), wanted, atol=4e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["paged", "continuous"])
def test_enqueue_on_device_pointers(trt, tmp_path, layout):
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_life_cycle_attends(trt, tmp_path, layout, "cuda", KernelAttention)


@pytest.mark.lean
class TestOnLean:
    @pytest.fixture
    def lean(self):
        import tensorrt_lean

        return tensorrt_lean

    @pytest.fixture
    def plugin(self, trt, tmp_path):
        return plugin_api.parse(trt, plugin_nodes(tmp_path)[1])

    @pytest.mark.parametrize("layout", ["paged", "continuous"])
    def test_the_whole_life_cycle(self, trt, tmp_path, layout):
        assert_life_cycle_attends(trt, tmp_path, layout, "cpu", ShimAttention)

    def test_the_registry_has_the_creator_once(self, trt, lean):
        creator = lean.get_plugin_registry().get_creator(AttentionParams.op_type, "1", DOMAIN)
        assert creator is register(trt)[AttentionParams.op_type]
        assert [field.name for field in creator.field_names] == list(field_types(AttentionParams))

    def test_the_bindings_accept_the_plugin_and_its_clones(self, trt, lean, plugin):
        """Called on the base class, these go through TensorRT's C++ interfaces and back."""
        creator, collection = (
            register(trt)[AttentionParams.op_type],
            plugin.get_fields_to_serialize(),
        )
        made = lean.IPluginCreatorV3One.create_plugin(
            creator, "node", collection, lean.TensorRTPhase.RUNTIME
        )
        for each in (made, plugin.clone(), plugin.attach_to_context(None)):
            assert each is not plugin
            core, building, running = (
                lean.IPluginV3.get_capability_interface(each, kind)
                for kind in lean.PluginCapabilityType.__members__.values()
            )
            assert (core.plugin_name, core.plugin_namespace) == (AttentionParams.op_type, DOMAIN)
            assert (core.plugin_version, building.num_outputs) == ("1", 1)
            assert isinstance(running, lean.IPluginV3OneRuntime)

    def test_it_overrides_every_method_that_the_bindings_require(self, lean, plugin):
        optional = {"destroy", "get_valid_tactics", "get_workspace_size"}
        for interface in plugin_api.INTERFACES:
            for name, method in vars(getattr(lean, interface)).items():
                if callable(method) and not name.startswith("_") and name not in optional:
                    assert (
                        getattr(type(plugin), name).__module__ == "clikart_plugins.tensorrt.plugin"
                    )

    def test_serialized_fields_outlive_the_call(self, lean, plugin):
        kept = plugin.get_fields_to_serialize()
        gc.collect()
        reused = [np.full(size, -1, np.int32) for size in (1, 2) for _ in range(500)]
        found = {field.name: field.data.tolist() for field in kept}
        assert isinstance(kept, lean.PluginFieldCollection_)
        assert found == {
            "layer": [1],
            "heads": [2],
            "kv_heads": [1],
            "head_dim": [32],
            "scale": pytest.approx([0.15]),
            "window": [20],
            "softcap": [5.0],
            "alibi_slopes": pytest.approx([0.1, 0.05]),
            "sinks": [0.5, -0.5],
        }
        assert all((array == -1).all() for array in reused)

    def test_the_output_is_like_q(self, lean, plugin):
        q, k = lean.DimsExprs(3), lean.DimsExprs(3)
        assert plugin.get_output_shapes([q, k, k], [], None) == [q]
        assert plugin.get_output_data_types([lean.bfloat16, lean.int32]) == [lean.bfloat16]

    def test_formats(self, trt, lean, plugin):
        def supported(position, *types, format=trt.TensorFormat.LINEAR):
            tensors = [plugin_api.describe_dynamic(dtype, (), format) for dtype in types]
            return plugin.supports_format_combination(position, tensors, 6)

        half, brain, index = lean.float16, lean.bfloat16, lean.int32
        assert supported(0, half) and supported(0, brain) and not supported(0, lean.float32)
        assert not supported(0, half, format=trt.TensorFormat.CHW2)
        assert supported(1, brain, brain) and not supported(1, half, brain)
        assert supported(3, *[half] * 3, index) and not supported(3, *[half] * 3, lean.int64)
        inputs = [half] * 3 + [index] * 3
        assert supported(6, *inputs, half) and not supported(6, *inputs, brain)

    def test_a_build_during_a_load_launches_nothing(self, trt, tmp_path):
        with PluginHost(()).adopting():
            _, fields = built(trt, plugin_nodes(tmp_path)[0])
        assert list(fields) == ["layer", "heads", "kv_heads", "head_dim", "scale"]


def test_tensorrt_rtx_never_gets_the_plugin():
    with pytest.raises(ClikartError, match="TensorRT-RTX has no plugins"):
        register(ModuleType("tensorrt_rtx"))
