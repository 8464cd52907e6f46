"""TensorRT's plugin classes, real or stood in for, and the order in which it calls a plugin."""

from enum import IntEnum
from types import SimpleNamespace

import numpy as np
import onnx

# tensorrt-lean lacks this one, so descriptors are plain objects with either set of classes.
TensorFormat = IntEnum("TensorFormat", "LINEAR CHW2", start=0)
INTERFACES = ("IPluginV3", "IPluginV3OneCore", "IPluginV3OneBuild", "IPluginV3OneRuntime")


def stand_ins():
    registry = IPluginRegistry()
    return {name: type(name, (), {}) for name in (*INTERFACES, "IPluginCreatorV3One")} | {
        "DataType": IntEnum("DataType", "FLOAT HALF BF16 INT32 INT64 BOOL"),
        "DimsExprs": tuple,
        "PluginCapabilityType": IntEnum("PluginCapabilityType", "CORE BUILD RUNTIME"),
        "PluginField": PluginField,
        "PluginFieldCollection": list,
        "PluginFieldCollection_": list,
        "PluginFieldType": IntEnum("PluginFieldType", "FLOAT32 INT32"),
        "TensorFormat": TensorFormat,
        "TensorRTPhase": IntEnum("TensorRTPhase", "BUILD RUNTIME"),
        "get_plugin_registry": lambda: registry,
    }


def from_lean():
    import tensorrt_lean

    real = {name: getattr(tensorrt_lean, name, stand_in) for name, stand_in in stand_ins().items()}
    return real | {
        "DimsExprs": tuple
    }  # The real one holds expressions, which only a builder makes.


class PluginField:
    def __init__(self, name, data, type):
        self.name, self.data, self.type, self.size = name, data, type, data.size


class IPluginRegistry:
    def __init__(self):
        self._creators = {}

    def register_creator(self, creator, plugin_namespace):
        key = creator.name, creator.plugin_version, plugin_namespace
        return self._creators.setdefault(key, creator) is creator

    def get_creator(self, name, version, namespace):
        return self._creators.get((name, version, namespace))


def describe(dtype, shape, format=TensorFormat.LINEAR):
    return SimpleNamespace(type=dtype, dims=tuple(shape), format=format)


def describe_dynamic(dtype, shape, format=TensorFormat.LINEAR):
    return SimpleNamespace(desc=describe(dtype, shape, format))


def parse(trt, node):
    """The plugin of an ONNX node, made as the parser makes it. None if no creator matches."""
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    version = attributes.get("plugin_version", b"1").decode()
    namespace = attributes.get("plugin_namespace", b"").decode()
    creator = trt.get_plugin_registry().get_creator(node.op_type, version, namespace)
    if creator is None:
        return None
    fields = {}
    for declared in creator.field_names:
        if declared.name in attributes:
            value = np.array(attributes[declared.name], ndmin=1)
            fields[declared.name] = value.astype("float32" if value.dtype.kind == "f" else "int32")
    return _create(trt, creator, fields, trt.TensorRTPhase.BUILD)


def build(trt, plugin, types, shapes):
    """Takes a plugin through a build on inputs of these types and shapes. Returns what is saved."""
    building = plugin.clone().get_capability_interface(trt.PluginCapabilityType.BUILD)
    output_types = building.get_output_data_types(types)
    output_shapes = building.get_output_shapes(shapes, [], SimpleNamespace(constant=int))
    assert len(output_types) == len(output_shapes) == building.num_outputs
    tensors = list(map(describe_dynamic, types + output_types, shapes + output_shapes))
    for position in range(len(tensors)):
        known = tensors[: position + 1] + [None] * (len(tensors) - position - 1)
        if not building.supports_format_combination(position, known, len(types)):
            raise ValueError(f"the plugin supports no format for its tensor {position}")
    building.configure_plugin(tensors[: len(types)], tensors[len(types) :])

    # The builder may time the plugin. These addresses would crash any kernel that it launched.
    timed = building.clone().get_capability_interface(trt.PluginCapabilityType.RUNTIME)
    inputs, outputs = [t.desc for t in tensors[: len(types)]], [tensors[-1].desc]
    timed.set_tactic(0)
    timed.on_shape_change(inputs, outputs)
    timed.enqueue(inputs, outputs, [256] * len(inputs), [256], 0, 0)

    core = timed.get_capability_interface(trt.PluginCapabilityType.CORE)
    fields = {field.name: np.array(field.data) for field in timed.get_fields_to_serialize()}
    return (core.plugin_name, core.plugin_version, core.plugin_namespace), fields


def load(trt, saved):
    key, fields = saved
    creator = trt.get_plugin_registry().get_creator(*key)
    plugin = _create(trt, creator, fields, trt.TensorRTPhase.RUNTIME)
    plugin.get_capability_interface(trt.PluginCapabilityType.RUNTIME).set_tactic(0)
    return plugin


def _create(trt, creator, fields, phase):
    buffers = {name: data.copy() for name, data in fields.items()}
    entries = [
        trt.PluginField(name, data, getattr(trt.PluginFieldType, data.dtype.name.upper()))
        for name, data in buffers.items()
    ]
    plugin = creator.create_plugin("node", trt.PluginFieldCollection(entries), phase)
    for data in buffers.values():  # TensorRT frees them once the plugin is made.
        data.fill(-1)
    return plugin
