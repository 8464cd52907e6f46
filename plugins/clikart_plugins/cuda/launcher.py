"""Loads and launches kernels through the CUDA driver.

`cuda.core.launch` cannot pass a struct by value, which is each kernel's one parameter.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import torch
from cuda.bindings import driver

from clikart_plugins.cuda.compiler import Source, cached_cubin
from clikart_plugins.cuda.targets import OLDEST_ARCHITECTURE, Target
from clikart_plugins.errors import ClikartError


class Kernel(Protocol):
    def __call__(self, grid: tuple[int, int], args: ctypes.Structure, stream: int) -> None:
        """Launches with a copy of `args`. It neither allocates nor synchronizes."""


class Launcher(Protocol):
    """Where the kernels run. The tests have one that runs them on the host."""

    target: Target

    def load(self, source: Source, name: str, *, threads: int, shared_bytes: int = 0) -> Kernel:
        """The `extern "C"` kernel `name`, for blocks of this size and dynamic shared memory."""

    def current_stream(self) -> int: ...


class CudaLauncher:
    """One GPU, in its primary context, which torch and TensorRT use too."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._modules: dict[Source, Any] = {}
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
                f"The kernels need compute capability 8.0 or later, and this GPU has "
                f"{major}.{minor}."
            )
        self._context = _call(driver.cuDevicePrimaryCtxRetain, device)

    def current_stream(self) -> int:
        return torch.cuda.current_stream(self._ordinal).cuda_stream

    def load(self, source: Source, name: str, *, threads: int, shared_bytes: int = 0) -> Kernel:
        with self._current():
            if source not in self._modules:
                cubin = cached_cubin(source, self.target.architecture)
                self._modules[source] = _call(driver.cuModuleLoadData, cubin)
            function = _call(driver.cuModuleGetFunction, self._modules[source], name.encode())
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(driver.cuFuncSetAttribute, function, limit, shared_bytes)

        def launch(grid: tuple[int, int], args: ctypes.Structure, stream: int) -> None:
            parameters = (ctypes.c_void_p * 1)(ctypes.addressof(args))
            shape = (*grid, 1, threads, 1, 1, shared_bytes)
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
