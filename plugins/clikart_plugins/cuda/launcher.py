"""Loads and launches the kernels through the CUDA driver."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from cuda.bindings import driver

from clikart_plugins.cuda.compiler import cached_cubin
from clikart_plugins.errors import ClikartError
from clikart_plugins.ops.attention.variant import THREADS, Target, Variant
from clikart_plugins.support import OLDEST_ARCHITECTURE


class Args(ctypes.Structure):
    """The kernels' one parameter, as `csrc/args.cuh` declares it."""

    _fields_ = tuple(
        (name, kind)
        for kind, names in (
            (ctypes.c_void_p, "q k v out cu_seqlens_q cu_seqlens_k pages plan"),
            (ctypes.c_void_p, "keys values workspace counters slopes sinks"),
            (ctypes.c_int64, "page_stride head_stride"),
            (ctypes.c_int32, "tokens kv_heads group page_size pages_per_sequence"),
            (ctypes.c_int32, "window workspace_rows"),
            (ctypes.c_float, "scale softcap key_scale value_scale"),
        )
        for name in names.split()
    )


class Kernel(Protocol):
    def __call__(self, grid: tuple[int, int], args: Args, stream: int) -> None:
        """Launches with a copy of `args`. It neither allocates nor synchronizes."""


class Kernels(NamedTuple):
    attention: Kernel
    append: Kernel


class Launcher(Protocol):
    """Where the kernels run. The tests have one that runs them on the host."""

    target: Target

    def load(self, variant: Variant) -> Kernels: ...

    def current_stream(self) -> int: ...


class CudaLauncher:
    """One GPU, in its primary context, which torch and TensorRT use too."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._loaded: dict[Variant, Kernels] = {}
        _call(driver.cuInit, 0)
        device = _call(driver.cuDeviceGet, ordinal)
        attribute = driver.CUdevice_attribute
        major, minor, multiprocessors, shared_bytes = (
            _call(driver.cuDeviceGetAttribute, name, device)
            for name in (
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
            )
        )
        self.target = Target(10 * major + minor, multiprocessors, shared_bytes)
        if self.target.architecture < OLDEST_ARCHITECTURE:
            raise ClikartError(
                f"The attention kernels need compute capability 8.0 or later, and this GPU has "
                f"{major}.{minor}."
            )
        self._context = _call(driver.cuDevicePrimaryCtxRetain, device)

    def load(self, variant: Variant) -> Kernels:
        if variant not in self._loaded:
            cubin = cached_cubin(variant, self.target.architecture)
            with self._current():
                module = _call(driver.cuModuleLoadData, cubin)
                self._loaded[variant] = Kernels(
                    attention=self._kernel(module, b"attention", variant.shared_bytes),
                    append=self._kernel(module, b"append", 0),
                )
        return self._loaded[variant]

    def current_stream(self) -> int:
        return torch.cuda.current_stream(self._ordinal).cuda_stream

    def _kernel(self, module: Any, name: bytes, shared_bytes: int) -> Kernel:
        function = _call(driver.cuModuleGetFunction, module, name)
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call(driver.cuFuncSetAttribute, function, limit, shared_bytes)

        def launch(grid: tuple[int, int], args: Args, stream: int) -> None:
            parameters = (ctypes.c_void_p * 1)(ctypes.addressof(args))
            shape = (*grid, 1, THREADS, 1, 1, shared_bytes)
            with self._current():
                on = driver.CUstream(stream)
                _call(driver.cuLaunchKernel, function, *shape, on, ctypes.addressof(parameters), 0)

        return launch

    @contextmanager
    def _current(self) -> Iterator[None]:
        """The calling thread may have another GPU's context, or none yet."""
        _call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            _call(driver.cuCtxPopCurrent)


@cache
def cuda_launcher(ordinal: int) -> CudaLauncher:
    """Modules stay loaded for the life of the process, as captured graphs may refer to them."""
    return CudaLauncher(ordinal)


def _call(function: Any, *arguments: Any) -> Any:
    status, *values = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise ClikartError(f"The CUDA driver's {function.__name__} failed with {status.name}.")
    return values[0] if values else None
