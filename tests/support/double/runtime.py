"""The double's runtime, engine and execution context."""

import traceback
from enum import IntEnum
from functools import partial

import numpy as np
import onnx
import torch

from clikart_plugins.ops import OP_TYPES
from clikart_trt.backends.tensorrt.engines import DTYPES
from tests.support.double import dense, memory, plugin_api
from tests.support.double.builder import (
    ITensor,
    Strict,
    fail,
    lacks_nvidias_plugins,
    read_plan,
    scratch_bytes,
)

DEVICE = "cpu"
Allocation = IntEnum("ExecutionContextAllocationStrategy", "STATIC USER_MANAGED")
Specialization = IntEnum("DynamicShapesKernelSpecializationStrategy", "LAZY EAGER")
TensorIOMode = IntEnum("TensorIOMode", "INPUT OUTPUT")
TensorLocation = IntEnum("TensorLocation", "DEVICE HOST")


def names(trt, rtx):
    enums = [Allocation, TensorIOMode, TensorLocation, *([Specialization] if rtx else [])]
    return {enum.__name__: enum for enum in enums} | {"Runtime": partial(Runtime, trt, rtx)}


class Runtime(Strict):
    def __init__(self, trt, rtx, logger):
        self._trt, self._rtx, self._logger = trt, rtx, logger

    def deserialize_cuda_engine(self, serialized_engine):
        plan = read_plan(serialized_engine)
        if plan is None:
            return fail(self._logger, "Serialization assertion failed: not a plan", None)
        if lacks_nvidias_plugins(self._trt, onnx.load_from_string(plan.model)):
            return fail(self._logger, "Cannot find plugin: ScatterElements", None)
        try:
            plugins = [plugin_api.load(self._trt, saved) for saved in plan.plugins]
        except Exception:
            traceback.print_exc()
            return fail(self._logger, "A plugin could not be created", None)
        return ICudaEngine(self, plan, plugins)


class IRuntimeCache(Strict):
    """Holds the input shapes that kernels have been specialized for."""

    def __init__(self):
        self._lines = set()

    def deserialize(self, blob):
        self._lines = set(blob.splitlines())
        return True

    def serialize(self):
        return memoryview(b"\n".join(sorted(self._lines)))


class IRuntimeConfig(Strict):
    _allocation = Allocation.STATIC

    def set_execution_context_allocation_strategy(self, strategy):
        self._allocation = strategy


class RtxIRuntimeConfig(IRuntimeConfig):
    dynamic_shapes_kernel_specialization_strategy = Specialization.LAZY
    _cache = None

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True


class ICudaEngine(Strict):
    num_io_tensors = device_memory_size_v2 = 0

    def __init__(self, runtime, plan, plugins):
        model = onnx.load_from_string(plan.model)
        self._runtime, self._plan, self._plugins = runtime, plan, plugins
        self._inputs = {value.name: ITensor(value) for value in model.graph.input}
        self._outputs = {value.name: ITensor(value) for value in model.graph.output}
        self._tensors = self._inputs | self._outputs
        self._types = {value.name: value for value in (*model.graph.value_info, *model.graph.input)}
        self._stages = dense.stages(model, DEVICE)
        self._traces = {}
        self._aliases = {
            node.output[0]: node.input[0]
            for node in model.graph.node
            if node.op_type == "TensorScatter" and {*node.output, node.input[0]} <= {*self._tensors}
        }
        self.num_io_tensors = len(self._tensors)
        self.device_memory_size_v2 = scratch_bytes(model)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self._inputs else TensorIOMode.OUTPUT

    def get_tensor_location(self, name):
        on_host = name in self._inputs and self._inputs[name].is_shape_tensor
        return TensorLocation.HOST if on_host else TensorLocation.DEVICE

    def get_tensor_dtype(self, name):
        return getattr(self._runtime._trt.DataType, self._tensors[name]._type)

    def get_aliased_input_tensor(self, name):
        return self._aliases.get(name)

    def create_runtime_config(self):
        return RtxIRuntimeConfig() if self._runtime._rtx else IRuntimeConfig()

    def create_execution_context(self, strategy_or_config=Allocation.STATIC):
        config = strategy_or_config
        if isinstance(strategy_or_config, Allocation):
            config = self.create_runtime_config()
            config.set_execution_context_allocation_strategy(strategy_or_config)
        return (RtxIExecutionContext if self._runtime._rtx else IExecutionContext)(self, config)

    def _trace(self, shapes):
        """The shape of every value between stages, from a run on zeros on the host."""
        key = tuple(shapes[name] for name in self._inputs)
        if key not in self._traces:
            values = {
                name: _widened(torch.zeros(shapes[name], dtype=DTYPES[tensor._type])).numpy()
                for name, tensor in self._inputs.items()
            }
            for stage in self._stages:
                if isinstance(stage, dense.Dense):
                    values |= stage.on_host(values)
                else:
                    given = [values[name].shape for name in stage.input]
                    sizes = {attribute.name: attribute.i for attribute in stage.attribute}
                    (shape,) = OP_TYPES[stage.op_type].output_shapes(given, sizes.get)
                    values[stage.output[0]] = np.zeros(shape, np.float32)
            self._traces[key] = {name: value.shape for name, value in values.items()}
        return self._traces[key]


def _widened(tensor):
    return tensor.float() if tensor.is_floating_point() else tensor


class IExecutionContext(Strict):
    nvtx_verbosity = None

    def __init__(self, engine, config):
        self._engine, self._config = engine, config
        self._fail = partial(fail, engine._runtime._logger)
        self._plugins = [plugin.attach_to_context(None) for plugin in engine._plugins]
        self._profile, self._scratch, self._addresses = 0, None, {}
        self._forget_shapes()
        self._captured = False

    def _forget_shapes(self):
        self._shapes = {n: t.shape for n, t in self._engine._inputs.items() if -1 not in t.shape}
        self._reshaped = self._changed = True

    def set_optimization_profile_async(self, profile_index, stream_handle):
        assert not self._captured, "a CUDA graph has captured this context"
        if not 0 <= profile_index < len(self._engine._plan.profiles):
            raise RuntimeError("Error in set optimization profile async.")
        self._profile = profile_index
        self._forget_shapes()
        return True

    def set_device_memory(self, memory, size):
        self._scratch = memory, size

    def set_input_shape(self, name, shape):
        assert type(shape) in (tuple, list)
        assert not self._captured, "a CUDA graph has captured this context"
        if name not in self._engine._inputs:
            return self._fail(f"{name} is not an input")
        fixed = (self._engine._inputs[name].shape,) * 3
        if not _within(shape, self._engine._plan.profiles[self._profile][0].get(name, fixed)):
            return self._fail(f"{shape} is outside profile {self._profile} for {name}")
        self._shapes[name] = tuple(shape)
        self._reshaped = self._changed = True
        return True

    def get_tensor_shape(self, name):
        if self._shapes.keys() != self._engine._inputs.keys():
            return self._engine._tensors[name].shape
        named = {}
        for input_name, tensor in self._engine._inputs.items():
            for axis, size in enumerate(self._shapes[input_name]):
                dim = tensor.get_dimension_name(axis)
                if dim and named.setdefault(dim, size) != size:
                    return self._fail(f"Dimensions with name {dim} must be equal", (-1,))
        return self._engine._trace(self._shapes)[name]

    def get_tensor_address(self, name):
        return self._addresses.get(name, 0)

    def set_tensor_address(self, name, address):
        if name not in self._engine._tensors:
            return self._fail(f"{name} is not an input or output")
        if not memory.is_aligned(address):
            return self._fail(f"The address of {name} is not aligned to 256 bytes")
        self._addresses[name] = address
        self._changed = True
        return True

    def execute_async_v3(self, stream_handle):
        engine = self._engine
        if unbound := [name for name in engine._tensors if not self._addresses.get(name)]:
            return self._fail(f"No address is set for {unbound}")
        if self._shapes.keys() != engine._inputs.keys():
            return self._fail("Not all input shapes are set")
        for output, source in engine._aliases.items():
            assert self._addresses[output] == self._addresses[source], f"{output} must alias"
        distinct = len(self._addresses) - len(engine._aliases)
        assert len(set(self._addresses.values())) == distinct, "two tensors share an address"
        assert DEVICE == "cpu" or stream_handle == torch.cuda.current_stream().cuda_stream
        if self._config._allocation == Allocation.USER_MANAGED:
            address, size = self._scratch
            assert size >= engine.device_memory_size_v2 and memory.is_aligned(address)
            memory.tensor_at(address, (size,), torch.uint8, DEVICE)
        if memory.capturing():
            assert not self._reshaped, "the first run after a change of shape cannot be captured"
            assert self._can_capture()
            self._captured = True

        shapes = engine._trace(self._shapes)
        bound = {}
        for name, tensor in engine._tensors.items():
            where = "cpu" if engine.get_tensor_location(name) == TensorLocation.HOST else DEVICE
            dtype = DTYPES[tensor._type]
            bound[name] = memory.tensor_at(self._addresses[name], shapes[name], dtype, where)
        for name, limits in engine._plan.profiles[self._profile][1].items():
            if not _within(bound[name].flatten().tolist(), limits):
                return self._fail(f"The values of {name} are outside profile {self._profile}")
        succeeded = self._run(bound, shapes, stream_handle)
        self._reshaped = self._changed = False
        return succeeded

    def _can_capture(self):
        return all(s.capturable for s in self._engine._stages if isinstance(s, dense.Dense))

    def _run(self, bound, shapes, stream):
        engine, values, plugins = self._engine, {}, iter(self._plugins)
        memory.submit(lambda: values.update({n: _widened(bound[n]) for n in engine._inputs}))
        for stage in engine._stages:
            if isinstance(stage, dense.Dense):
                memory.submit(lambda stage=stage: values.update(stage.on_device(values)))
            elif not self._enqueue(next(plugins), stage, values, shapes, stream):
                return self._fail(f"The plugin of {stage.name} failed")
        memory.submit(lambda: [bound[name].copy_(values[name]) for name in engine._outputs])
        return True

    def _enqueue(self, plugin, node, values, shapes, stream):
        """Gives the plugin copies of its inputs, as TensorRT may, and an output full of NaN."""
        trt, sources = self._engine._runtime._trt, [*node.input, node.input[0]]
        types = [ITensor(self._engine._types[name])._type for name in sources]
        *inputs, out = buffers = [
            torch.empty(shapes[name], dtype=DTYPES[dtype], device=DEVICE)
            for name, dtype in zip([*node.input, *node.output], types, strict=True)
        ]
        memory.submit(lambda: [t.copy_(values[n]) for t, n in zip(inputs, node.input, strict=True)])
        memory.submit(lambda: out.fill_(torch.nan))
        descs = [
            plugin_api.describe(getattr(trt.DataType, dtype), buffer.shape)
            for dtype, buffer in zip(types, buffers, strict=True)
        ]
        addresses = [buffer.data_ptr() for buffer in buffers]
        try:
            if self._changed:
                plugin.on_shape_change(descs[:-1], descs[-1:])
            plugin.enqueue(descs[:-1], descs[-1:], addresses[:-1], addresses[-1:], 0, stream)
        except BaseException:  # As the bindings do.
            traceback.print_exc()
            return False
        memory.submit(lambda: values.update({node.output[0]: out.float()}))
        return True


class RtxIExecutionContext(IExecutionContext):
    def is_stream_capturable(self, stream):
        allowed = "REQUIRE_USER_ALLOCATION" in self._engine._plan.flags
        return allowed and super()._can_capture()

    def _can_capture(self):
        strategy = self._config.dynamic_shapes_kernel_specialization_strategy
        assert strategy == Specialization.EAGER, "the graph would keep a fallback kernel"
        return self.is_stream_capturable(0)

    def _run(self, bound, shapes, stream):
        self._config._cache._lines.add(repr(self._shapes).encode())
        return super()._run(bound, shapes, stream)


def _within(values, limits):
    low, _, high = limits
    return len(values) == len(low) and all(
        a <= value <= b for a, value, b in zip(low, values, high, strict=True)
    )
