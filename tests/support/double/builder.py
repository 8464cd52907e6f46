"""The double's builder. Its plan is the ONNX model, the profiles and each plugin's saved fields."""

import io
import json
import pickle
from enum import IntEnum
from functools import partial
from types import SimpleNamespace

import onnx
from onnx import TensorProto

from tests.support.double import plugin_api
from tests.support.double.dense import is_plugin

MAGIC = b"double"
TYPE_NAMES = {
    TensorProto.FLOAT: "FLOAT",
    TensorProto.FLOAT16: "HALF",
    TensorProto.BFLOAT16: "BF16",
    TensorProto.INT32: "INT32",
    TensorProto.INT64: "INT64",
    TensorProto.BOOL: "BOOL",
}
BuilderFlag = IntEnum("BuilderFlag", "TF32")
RtxBuilderFlag = IntEnum("BuilderFlag", "TF32 REQUIRE_USER_ALLOCATION")
NetworkFlag = IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")
Verbosity = IntEnum("ProfilingVerbosity", "LAYER_NAMES_ONLY DETAILED")


def names(trt, rtx):
    found = {
        "Builder": lambda logger: Builder(trt, logger, rtx),
        "BuilderFlag": RtxBuilderFlag if rtx else BuilderFlag,
        "IStreamWriter": type("IStreamWriter", (), {}),
        "MatrixOperation": IntEnum("MatrixOperation", "NONE"),
        "NetworkDefinitionCreationFlag": NetworkFlag,
        "OnnxParser": lambda network, logger: OnnxParser(trt, network, rtx),
        "ProfilingVerbosity": Verbosity,
    }
    if not rtx:
        found["init_libnvinfer_plugins"] = partial(_register_nvidias_plugins, trt)
    else:
        found["ComputeCapability"] = IntEnum("ComputeCapability", "SM80 SM86 SM89 SM120 SM121")
    return found


def _register_nvidias_plugins(trt, logger, namespace):
    trt._has_nvidias_plugins = namespace == ""
    return True


def lacks_nvidias_plugins(trt, model):
    """The parser makes one of NVIDIA's plugins of a ScatterElements with a reduction."""
    return not getattr(trt, "_has_nvidias_plugins", False) and any(
        node.op_type == "ScatterElements" and _attribute(node, "reduction", b"none") != b"none"
        for node in model.graph.node
    )


def _attribute(node, name, default):
    values = (onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name)
    return next(values, default)


def _dequantize_fault(model, node):
    """What full TensorRT's parser, or else its manual, has against a DequantizeLinear."""
    scales = next((t for t in model.graph.initializer if t.name == node.input[1]), None)
    if scales is None:  # NVFP4's are dequantized themselves.
        return None
    if not (onnx.numpy_helper.to_array(scales) > 0).all():
        return "Scale coefficients must all be positive"
    if _attribute(node, "block_size", 0) not in (0, 64, 128):
        return "The supported block sizes are 64 and 128"
    return None


class Strict:
    """Like a class of the bindings, it takes no public attribute that it does not declare."""

    def __setattr__(self, name, value):
        if not name.startswith("_") and not hasattr(type(self), name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name}")
        super().__setattr__(name, value)


def fail(logger, message, result=False):
    logger.log(logger.Severity.ERROR, message)
    return result


class ITensor(Strict):
    name = shape = is_shape_tensor = None

    def __init__(self, value):
        self._dims = value.type.tensor_type.shape.dim
        self._type = TYPE_NAMES[value.type.tensor_type.elem_type]
        self.name = value.name
        self.shape = tuple(d.dim_value if d.HasField("dim_value") else -1 for d in self._dims)
        # TensorRT decides by how the values are used. Here, any lone integer counts.
        self.is_shape_tensor = self._type.startswith("INT") and self.shape in ((), (1,))

    def get_dimension_name(self, axis):
        return self._dims[axis].dim_param or None


class INetworkDefinition(Strict):
    num_inputs = 0

    def get_input(self, index):
        return ITensor(self._model.graph.input[index])


class OnnxParser(Strict):
    num_errors = 0

    def __init__(self, trt, network, rtx):
        self._trt, self._network, self._rtx = trt, network, rtx

    def parse_from_file(self, model):
        network = self._network
        network._model = onnx.load(model)
        network.num_inputs = len(network._model.graph.input)
        network._plugins = []
        for node in filter(is_plugin, network._model.graph.node):
            network._plugins.append((node, plugin_api.parse(self._trt, node)))
            if network._plugins[-1][1] is None:
                return self._refuse(node, "Plugin not found")
        for node in () if self._rtx else network._model.graph.node:
            fault = node.op_type == "DequantizeLinear" and _dequantize_fault(network._model, node)
            if fault:
                return self._refuse(node, fault)
        return True

    def _refuse(self, node, cause):
        self._error, self.num_errors = ParserError(node, cause), 1
        return False

    def get_error(self, index):
        return self._error


class ParserError(Strict):
    def __init__(self, node, cause):
        self._node, self._cause = node, cause

    def desc(self):
        return self._cause

    def node_name(self):
        return self._node.name

    def node_operator(self):
        return self._node.op_type


class IOptimizationProfile(Strict):
    def __init__(self):
        self._shapes, self._values = {}, {}

    def set_shape(self, input, min, opt, max):
        self._shapes[input] = _ordered(min, opt, max)

    def set_shape_input(self, input, min, opt, max):
        self._values[input] = _ordered(min, opt, max)


def _ordered(*points):
    if not all(low <= opt <= high for low, opt, high in zip(*points, strict=True)):
        raise ValueError(f"{points} is inconsistent")
    return points


class ITimingCache(Strict):
    """Holds the name of each graph that was built with it."""

    def __init__(self, entries):
        self._entries = entries

    def combine(self, input_cache, ignore_mismatch):
        self._entries |= input_cache._entries
        return True

    def serialize(self):
        return memoryview(json.dumps(sorted(self._entries)).encode())


class IBuilderConfig(Strict):
    max_aux_streams = -1
    profiling_verbosity = Verbosity.LAYER_NAMES_ONLY

    def __init__(self):
        self._flags, self._profiles, self._timings = {"TF32"}, [], None

    def set_flag(self, flag):
        self._flags.add(flag.name)

    def clear_flag(self, flag):
        self._flags.discard(flag.name)

    def add_optimization_profile(self, profile):
        self._profiles.append(profile)
        return len(self._profiles) - 1

    def create_timing_cache(self, serialized_timing_cache):
        return ITimingCache(set(json.loads(serialized_timing_cache or b"[]")))

    def set_timing_cache(self, cache, ignore_mismatch):
        self._timings = cache
        return True


class RtxIBuilderConfig(IBuilderConfig):
    num_compute_capabilities = 0

    def set_compute_capability(self, compute_capability, index):
        return index < self.num_compute_capabilities


class Builder(Strict):
    def __init__(self, trt, logger, rtx):
        self._trt, self._logger, self._rtx = trt, logger, rtx

    def create_network(self, flags):
        assert flags == 1 << NetworkFlag.STRONGLY_TYPED
        return self._trt._network()

    def create_builder_config(self):
        return RtxIBuilderConfig() if self._rtx else IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        network._finish()
        plan = io.BytesIO()
        built = self.build_serialized_network_to_stream(network, config, plan)
        return plan.getbuffer() if built else None

    def build_serialized_network_to_stream(self, network, config, writer):
        model = network._model
        for profile in config._profiles:
            for tensor in map(ITensor, model.graph.input):
                ranges = profile._values if tensor.is_shape_tensor else profile._shapes
                if tensor.name not in ranges and (tensor.is_shape_tensor or -1 in tensor.shape):
                    return fail(self._logger, f"{tensor.name} is missing from a profile")
        values = {v.name: v for v in (*model.graph.value_info, *model.graph.input)}
        saved = []
        for node, plugin in network._plugins:
            inputs = [ITensor(values[name]) for name in node.input]
            types = [getattr(self._trt.DataType, tensor._type) for tensor in inputs]
            try:
                saved.append(plugin_api.build(self._trt, plugin, types, [t.shape for t in inputs]))
            except ValueError as error:
                return fail(self._logger, str(error))
        if config._timings is not None:
            config._timings._entries.add(model.graph.name)
        _log_cost(self._logger, model, config)
        plan = SimpleNamespace(
            model=model.SerializeToString(),
            profiles=[(profile._shapes, profile._values) for profile in config._profiles],
            plugins=saved,
            flags=config._flags,
        )
        serialized = MAGIC + pickle.dumps(plan)
        return writer.write(serialized) == len(serialized)


def scratch_bytes(model):
    return 1000 * len(model.graph.node)


def _log_cost(logger, model, config):
    """In TensorRT's words, with one kernel for each node."""
    layers = ["Layers:"]
    for profile in range(len(config._profiles)):
        logger.log(logger.Severity.INFO, f"Total Activation Memory: {scratch_bytes(model)} bytes")
        mark = f" [profile {profile}]" if profile else ""
        for node in model.graph.node:
            kind = "PluginV3" if is_plugin(node) else "kgen"
            layers.append(f"Name: {node.name}{mark}, LayerType: {kind}, Inputs: []")
    weights = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
    logger.log(logger.Severity.INFO, f"Total Weights Memory: {weights} bytes")
    if config.profiling_verbosity == Verbosity.DETAILED:
        logger.log(logger.Severity.VERBOSE, "\n".join(layers))


def read_plan(serialized):
    """None for anything that the double did not build."""
    serialized = bytes(serialized)
    return pickle.loads(serialized[len(MAGIC) :]) if serialized.startswith(MAGIC) else None
