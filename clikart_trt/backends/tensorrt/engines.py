"""Loads plans and runs them on torch tensors, with full TensorRT or with TensorRT-RTX."""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from clikart_plugins.cuda import diskcache
from clikart_trt.backends import host
from clikart_trt.backends.tensorrt.library import Library, TensorRTError, load_library
from clikart_trt.specs import Shape

if TYPE_CHECKING:
    from clikart_trt.backends.program import Allocate, Tensors
    from clikart_trt.bundle import Bundle

ALIGNMENT = 256
DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT8": torch.int8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "UINT8": torch.uint8,
    "BOOL": torch.bool,
}


class Port(NamedTuple):
    """One input or output of an engine."""

    name: str
    dtype: torch.dtype
    on_host: bool
    """TensorRT computes shapes from its values, and so reads it from host memory."""
    spare: torch.Tensor
    """Bound in its place when it is empty, since torch then gives null, which TensorRT refuses."""


def load_engines(
    bundle: Bundle, backend: str, device: torch.device | str, files: Sequence[str] = ()
) -> dict[str, TrtEngine]:
    """These plans, or the program's, by file. They must never run at the same time."""
    library = load_library(backend)
    library.forget_errors()
    runtime = library.trt.Runtime(library.logger)
    plans = {}
    for name in files or bundle.manifest.artifacts[backend].files:
        with (
            bundle.reading(name),
            bundle.file(name).open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as serialized,
        ):
            plan = runtime.deserialize_cuda_engine(serialized)
        if plan is None:
            fix = f"If it was built on another host, rebuild it: {bundle.rebuild_command}"
            raise library.failure(f"load {name}", fix=fix)
        plans[name] = plan
    shared = Shared(
        library, [*plans.values()], device, bundle.manifest.fingerprint + "".join(files)
    )
    return {name: TrtEngine(plan, shared) for name, plan in plans.items()}


class Shared:
    """What all contexts of a bundle's engines share: scratch memory and compiled kernels."""

    def __init__(
        self, library: Library, plans: Sequence[Any], device: torch.device | str, fingerprint: str
    ) -> None:
        self.library = library
        size = max(ALIGNMENT, *(plan.device_memory_size_v2 for plan in plans))
        self.scratch = torch.empty(size, dtype=torch.uint8, device=device)
        ports = max(plan.num_io_tensors for plan in plans)
        self.spares = torch.empty(ports, ALIGNMENT, dtype=torch.uint8, device=device)
        self._jit = (
            _RtxKernels(library, plans[0], fingerprint) if library.backend == host.RTX else None
        )
        if self._jit is not None:
            weakref.finalize(self, self._jit.save)

    def create_context(self, plan: Any, *, eager: bool) -> tuple[Any, Any]:
        """A context that has no scratch memory yet, and what must outlive it."""
        strategy = self.library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self._jit is None:
            return plan.create_execution_context(strategy), None
        config = plan.create_runtime_config()
        config.set_execution_context_allocation_strategy(strategy)
        if not config.set_runtime_cache(self._jit.cache):
            raise self.library.failure("attach its runtime cache")
        if eager:
            eager = self.library.trt.DynamicShapesKernelSpecializationStrategy.EAGER
            config.dynamic_shapes_kernel_specialization_strategy = eager
        return plan.create_execution_context(config), config

    def stream(self) -> int:
        device = self.scratch.device
        return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0


class _RtxKernels:
    """What TensorRT-RTX compiles at first use. Alike pieces share it, and so do later loads."""

    def __init__(self, library: Library, plan: Any, fingerprint: str) -> None:
        config = plan.create_runtime_config()
        self.cache = config.create_runtime_cache()
        self._config, self._plan = config, plan  # They outlive what was made from them.
        self._name = f"rtx-kernels-{library.version}-{host.current_gpu()}-{fingerprint}"
        if saved := diskcache.read(self._name):
            self.cache.deserialize(saved)  # It stays empty if another driver saved them.

    def save(self) -> None:
        if (serialized := self.cache.serialize()) is not None:
            diskcache.write(self._name, bytes(serialized))


class TrtEngine:
    """One deserialized plan."""

    def __init__(self, plan: Any, shared: Shared) -> None:
        self._plan = plan
        self._shared = shared
        trt = shared.library.trt
        self._inputs: list[Port] = []
        self._outputs: list[Port] = []
        for index in range(plan.num_io_tensors):
            name = plan.get_tensor_name(index)
            is_input = plan.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            on_host = plan.get_tensor_location(name) == trt.TensorLocation.HOST
            dtype = DTYPES[plan.get_tensor_dtype(name).name]
            port = Port(name, dtype, on_host, shared.spares[index])
            (self._inputs if is_input else self._outputs).append(port)
        self.host_inputs = {port.name for port in self._inputs if port.on_host}
        # TensorRT updates a static KV cache in place, and wants one address for past and present.
        aliases = {port.name: plan.get_aliased_input_tensor(port.name) for port in self._outputs}
        self.in_place = {output: source for output, source in aliases.items() if source}

    def context(
        self, profile: int, *, eager: bool = False, allocate: Allocate | None = None
    ) -> Context:
        """A new context for one profile. `allocate` gives the outputs that a run does not bind.

        With `eager`, TensorRT-RTX compiles for each new shape before it runs, where it would run a
        general kernel meanwhile. A CUDA graph would keep that slow kernel for good.
        """
        ports = self._inputs, self._outputs
        return Context(self._plan, self._shared, *ports, profile, eager, allocate)


class Context:
    """A `Stage`: an execution context on one profile, which is told only what has changed."""

    def __init__(
        self,
        plan: Any,
        shared: Shared,
        inputs: list[Port],
        outputs: list[Port],
        profile: int,
        eager: bool,
        allocate: Allocate | None,
    ) -> None:
        library = shared.library
        # Attributes are freed in the order of their assignment, and each of these needs the next.
        self._context, self._config = shared.create_context(plan, eager=eager)
        self._plan, self._shared = plan, shared
        if self._context is None:
            raise library.failure("create an execution context")
        # Plans are built with DETAILED verbosity, whose NVTX ranges would slow every enqueue.
        self._context.nvtx_verbosity = library.trt.ProfilingVerbosity.LAYER_NAMES_ONLY
        if profile:  # A new context is on profile 0.
            try:
                self._context.set_optimization_profile_async(profile, shared.stream())
            except RuntimeError:  # The bindings raise where the C++ call returns false.
                raise library.failure(f"select profile {profile}") from None
        self._context.set_device_memory(shared.scratch.data_ptr(), len(shared.scratch))
        self._inputs, self._outputs, self._allocate = inputs, outputs, allocate
        self.inputs, self.outputs = ([port.name for port in ports] for ports in (inputs, outputs))
        self._shapes: dict[str, Shape] = {}
        self._addresses: dict[str, int] = {}
        self._host_values: dict[str, torch.Tensor] = {}

    def run(self, tensors: Tensors) -> None:
        """Enqueues the engine on the current stream. Outputs that `tensors` lacks are added."""
        library = self._shared.library
        library.forget_errors()
        for port in self._inputs:
            tensor = tensors[port.name]
            if port.on_host:
                tensor = self._on_host(port.name, tensor)
            self._bind(port, tensor)
            if self._shapes.get(port.name) != tensor.shape:
                self._shapes.pop(port.name, None)
                if not self._context.set_input_shape(port.name, tuple(tensor.shape)):
                    raise library.failure(f"take {port.name} at shape {tuple(tensor.shape)}")
                self._shapes[port.name] = tensor.shape
        for port in self._outputs:
            self._bind(port, self._output(port, tensors))
        if not self._context.execute_async_v3(self._shared.stream()):
            raise library.failure("run the engine")

    def capturable(self) -> bool:
        """Whether a CUDA graph can hold the last run. Only TensorRT-RTX can say no beforehand."""
        if self._shared.library.backend != host.RTX:
            return True
        return self._context.is_stream_capturable(self._shared.stream())

    def _output(self, port: Port, tensors: Tensors) -> torch.Tensor:
        dims = self._context.get_tensor_shape(port.name)
        try:
            shape = dims[: len(dims)]
        except ValueError:  # Shapes that contradict each other give dimensions of rank -1.
            shape = (-1,)
        if -1 in shape:
            raise self._shared.library.failure(f"infer the shape of {port.name}")
        if self._allocate and port.name not in tensors:
            tensors[port.name] = self._allocate(port.name, shape, port.dtype)
        elif tensors[port.name].shape != shape:
            given = tuple(tensors[port.name].shape)
            raise TensorRTError(f"The engine writes {port.name} at shape {shape}, not {given}.")
        return tensors[port.name]

    def _on_host(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """A host copy at an aligned address that holds for the context's life."""
        if name not in self._host_values:
            room = torch.empty(ALIGNMENT + tensor.nbytes, dtype=torch.uint8, device="cpu")
            start = -room.data_ptr() % ALIGNMENT
            aligned = room[start : start + tensor.nbytes]
            self._host_values[name] = aligned.view(tensor.dtype).view(tensor.shape)
        return self._host_values[name].copy_(tensor)

    def _bind(self, port: Port, tensor: torch.Tensor) -> None:
        device = torch.device("cpu") if port.on_host else self._shared.scratch.device
        if tensor.dtype != port.dtype or tensor.device != device or not tensor.is_contiguous():
            raise TensorRTError(
                f"The engine takes {port.name} as a contiguous {port.dtype} tensor on {device}, "
                f"but got {tensor.dtype} on {tensor.device} with strides {tensor.stride()}."
            )
        address = (tensor if tensor.numel() else port.spare).data_ptr()
        if self._addresses.get(port.name) != address:
            if not self._context.set_tensor_address(port.name, address):
                raise self._shared.library.failure(f"bind {port.name}")
            self._addresses[port.name] = address
