"""Any op as a TensorRT `IPluginV3`, and its creator.

A plan stores only each op's index and attributes. The kernels and the cache belong to the runtime,
which lends them to the plugins of the engine that it loads. A plugin that the builder runs on
made-up data launches nothing, and one that anything else has loaded fails.
"""

from __future__ import annotations

from functools import cache
from typing import Any, ClassVar

import numpy as np

from clikart_plugins.ops import OP_TYPES
from clikart_plugins.ops.base import DOMAIN, Op
from clikart_plugins.tensorrt.host import Fields, PluginError, PluginHost, field_types

VERSION = "1"


class OpPlugin:
    """The plugin's methods. `plugin_class` joins them to a TensorRT module's base classes."""

    trt: ClassVar[Any]

    def __init__(
        self, kind: type[Op], fields: Fields, host: PluginHost | None, timed: bool
    ) -> None:
        for interface in _interfaces(self.trt):
            interface.__init__(self)
        self.plugin_name = kind.op_type
        self.plugin_version = VERSION
        self.plugin_namespace = DOMAIN
        self.num_outputs = len(kind.outputs)
        self.timing_cache_id = VERSION  # There is one tactic, so all layers share an entry.
        self._kind, self._fields = kind, fields
        self._layer = int(fields["layer"][0])
        self._host, self._timed = host, timed
        self._serialized = _Collection(self.trt, fields)

    def get_capability_interface(self, type: Any) -> OpPlugin:
        return self

    def clone(self) -> OpPlugin:
        return self.__class__(self._kind, self._fields, self._host, self._timed)

    def get_output_data_types(self, input_types: list[Any]) -> list[Any]:
        return self._kind.output_types(input_types)

    def get_output_shapes(self, inputs: list[Any], shape_inputs: Any, builder: Any) -> list[Any]:
        def size(name: str) -> Any:
            return builder.constant(int(self._fields[name][0]))

        shapes = self._kind.output_shapes(inputs, size)
        return [
            self.trt.DimsExprs(shape) if isinstance(shape, tuple) else shape for shape in shapes
        ]

    def supports_format_combination(self, pos: int, in_out: list[Any], num_inputs: int) -> bool:
        trt, desc = self.trt, in_out[pos].desc
        own = self._kind.inputs[pos] if pos < len(self._kind.inputs) else None
        if pos == 0:
            types = [trt.DataType.HALF, trt.DataType.BF16]
        elif own in self._kind.wide:
            types = [trt.DataType.FLOAT]
        elif own and own not in self._kind.integers:
            types = [in_out[0].desc.type]
        elif pos < num_inputs:
            types = [trt.DataType.INT32]
        else:
            given = [tensor.desc.type for tensor in in_out[:num_inputs]]
            types = [self._kind.output_types(given)[pos - num_inputs]]
        return desc.type in types and desc.format == trt.TensorFormat.LINEAR

    def configure_plugin(self, inputs: list[Any], outputs: list[Any]) -> None:
        """Nothing depends on the profile. TensorRT requires the method."""

    def get_fields_to_serialize(self) -> Any:
        return self._serialized.handle

    def set_tactic(self, tactic: int) -> None:
        """There is one tactic. The Python bindings require the method."""

    def attach_to_context(self, resources: Any) -> OpPlugin:
        return self.clone()

    def on_shape_change(self, inputs: list[Any], outputs: list[Any]) -> None:
        """The runtime plans each step. The bindings count the tensors for `enqueue` here."""

    def enqueue(
        self,
        input_desc: list[Any],
        output_desc: list[Any],
        inputs: list[int],
        outputs: list[int],
        workspace: int,
        stream: int,
    ) -> None:
        if self._host is not None:
            self._host.launch(self._layer, input_desc[0].dims[0], inputs, outputs, stream)
        elif not self._timed:
            raise PluginError(
                f"{self.plugin_name} has no cache and no kernels, so it cannot write its output. "
                "Run the bundle with clikart_trt.Runtime, or in Polygraphy with --clikart."
            )


class OpCreator:
    """The creator's methods. `register` joins them to a TensorRT module's base class."""

    trt: ClassVar[Any]

    def __init__(self, kind: type[Op]) -> None:
        self.trt.IPluginCreatorV3One.__init__(self)
        self._kind = kind
        self.name = kind.op_type
        self.plugin_version = VERSION
        self.plugin_namespace = DOMAIN
        empty = {name: np.zeros(0, dtype) for name, dtype in field_types(kind).items()}
        self._declared = _Collection(self.trt, empty)
        self.field_names = self._declared.handle

    def create_plugin(self, name: str, collection: Any, phase: Any) -> OpPlugin:
        fields = {field.name: np.array(field.data) for field in collection if field.size}
        if "layer" not in fields:
            raise PluginError(f"The {self.name} node {name} has no layer attribute.")
        loaded = phase == self.trt.TensorRTPhase.RUNTIME
        host = PluginHost.loading if loaded else None
        if host is not None:
            host.adopt(self._kind, fields)
        return plugin_class(self.trt)(
            self._kind, fields, host, not loaded or bool(PluginHost.builds)
        )


class _Collection:
    """Fields for TensorRT, which holds only bare pointers to them. Keep this while it may read."""

    def __init__(self, trt: Any, fields: Fields) -> None:
        self._entries = [
            trt.PluginField(name, data, getattr(trt.PluginFieldType, data.dtype.name.upper()))
            for name, data in fields.items()
        ]
        # The name without an underscore is a mere list. The bindings convert it only on a thread
        # that is inside a call from Python, and TensorRT does not promise to call from one.
        self.handle = trt.PluginFieldCollection_(trt.PluginFieldCollection(self._entries))


def _interfaces(trt: Any) -> tuple[Any, ...]:
    return trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime


@cache
def plugin_class(trt: Any) -> Any:
    return type("OpPlugin", (OpPlugin, *_interfaces(trt)), {"trt": trt})


def register(trt: Any) -> dict[str, Any]:
    """Puts each op's creator in the registry of `trt`. Call it before parsing or deserializing."""
    if "rtx" in trt.__name__:
        raise PluginError("TensorRT-RTX has no plugins, and its parser aborts on one.")
    return {name: _creator(trt, name) for name in OP_TYPES}


@cache
def _creator(trt: Any, op_type: str) -> Any:
    creator = type("OpCreator", (OpCreator, trt.IPluginCreatorV3One), {"trt": trt})(
        OP_TYPES[op_type]
    )
    if not trt.get_plugin_registry().register_creator(creator, DOMAIN):
        raise PluginError(f"TensorRT already has another plugin named {DOMAIN}::{op_type}.")
    return creator
