"""Runs the CUDA kernels' own source on the host, on CPU tensors. It needs g++ and x86-64.

In a process that has AddressSanitizer preloaded, the source is built with it.
"""

import ctypes
import os
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import torch

from clikart_plugins.cuda.diskcache import cached
from clikart_plugins.cuda.targets import TARGETS
from clikart_plugins.ops.attention.kernel import KernelAttention

FOLDER = Path(__file__).parent
FLAGS = ["-std=c++17", "-fPIC", "-fno-semantic-interposition", "-fno-strict-aliasing", "-mf16c"]
if "libasan" in os.environ.get("LD_PRELOAD", ""):
    FLAGS += ["-g1", "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all"]

# An H100's tiles, on few enough SMs that small steps are cut and merged too.
SMALL_HOPPER = TARGETS[90]._replace(multiprocessors=6)
KERNELS = {"attention": 0, "append": 1, "feed": 0, "summarize": 1, "draw": 2}  # in each entry


class Counts(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("launches", "bytes_read", "bank_conflicts", "products", "trips")
    )


def sanitizer_environment():
    """For a Python subprocess in which the shim runs under AddressSanitizer."""
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {**os.environ, "LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}


def _gxx(arguments, inputs):
    """The output of g++, cached like the cubins. `inputs` is what the arguments' files hold."""

    def build():
        with tempfile.TemporaryDirectory() as folder:
            for name, content in inputs.items():
                (Path(folder) / name).write_bytes(content)
            subprocess.run(["g++", *FLAGS, "-I.", *arguments, "-o", "out"], cwd=folder, check=True)
            return (Path(folder) / "out").read_bytes()

    return cached((FLAGS, arguments, inputs), build)


def _own(*names):
    return {name: (FOLDER / name).read_bytes() for name in names}


@cache
def _library(source):
    machine = _gxx(["-O3", "-c", "machine.cpp"], _own("machine.cpp", "machine.h"))
    entry = ("entry.cpp", "ptx.cuh") if source.path.stem == "attention" else ("sampling.cpp",)
    inputs = {**source.files(), **_own(*entry, "machine.h"), "machine.o": machine}
    defines = [f"-D{define}" for define in source.defines]
    arguments = ["-O1", "-shared", "-Wl,-Bsymbolic", *defines, entry[0], "machine.o"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernels.so"
        path.write_bytes(_gxx(arguments, inputs))
        library = ctypes.PyDLL(str(path))  # it keeps the GIL, as the machine is not reentrant
    library.launch.restype = ctypes.c_char_p
    return library


class ShimLauncher:
    """Each launch shuffles its blocks, warps and lanes anew, and adds to `counts`."""

    def __init__(self, target=SMALL_HOPPER):
        self.target = target
        self.counts = Counts()
        self._seed = 0

    def load(self, source, name, *, threads, shared_bytes=0):
        library = _library(source)

        def launch(grid, args, stream):
            self._seed += 1
            fault = library.launch(
                KERNELS[name],
                ctypes.byref(args),
                ctypes.sizeof(args),
                *grid,
                threads,
                shared_bytes,
                self._seed,
                ctypes.byref(self.counts),
            )
            assert fault is None, fault.decode()

        return launch

    def current_stream(self):
        return 0


class CapturingLauncher(ShimLauncher):
    """While `graph` is a list, launches are frozen into it, as a CUDA graph's are."""

    graph = None

    def load(self, *arguments, **sizes):
        kernel = super().load(*arguments, **sizes)

        def launch(grid, args, stream):
            frozen = partial(kernel, grid, type(args).from_buffer_copy(args), stream)
            return frozen() if self.graph is None else self.graph.append(frozen)

        return launch


class ShimAttention(KernelAttention):
    """Also takes float32, as the CPU backend gives it, by rounding to the pool's 16-bit type."""

    def __init__(self, layers, pools, *, dtype, max_tokens, target=SMALL_HOPPER):
        if dtype == torch.float32:
            dtype = torch.bfloat16 if pools[0].keys.dtype == torch.bfloat16 else torch.float16
        self.launcher = ShimLauncher(target)
        super().__init__(layers, pools, dtype=dtype, max_tokens=max_tokens, launcher=self.launcher)

    def run(self, layer, *tensors):
        if (out := tensors[-1]).dtype != torch.float32:
            return super().run(layer, *tensors)
        rounded = [tensor.to(self._dtype) for tensor in tensors]
        super().run(layer, *rounded)
        out.copy_(rounded[-1])
        return None
