"""Triton kernels without a GPU: interpreted on the CPU, or only compiled.

`conftest.py` sets TRITON_INTERPRET where there is no GPU. The interpreter's bfloat16 products are
wrong.
"""

import json
import os
import subprocess
import sys
from itertools import accumulate
from types import SimpleNamespace

import numpy as np


def compile_for(architecture):
    """From now on a launch only compiles, into the list that this returns. See `compiled`."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    kernels = []
    gpu = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps its kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    driver.set_active(gpu)
    JITFunction.__getitem__ = lambda kernel, grid: (
        lambda *args, **named: kernels.append(kernel.run(*args, grid=grid, warmup=True, **named))
    )
    return kernels


def resources(kernel):
    """A compiled kernel's shared memory and its matrix instructions."""
    names = ("mma.sync", "wgmma", "tcgen05.mma")
    return kernel.metadata.shared, [name for name in names if name in kernel.asm["ptx"]]


def scan_whole_slices(monkeypatch):
    """The interpreter combines a scan's elements one by one, which takes seconds for a tile."""
    from triton.runtime.interpreter import ScanOps

    def scan(self, tensors):
        arrays = [np.moveaxis(each.handle.data, self.axis, 0) for each in tensors]
        slices = accumulate(zip(*arrays, strict=True), lambda a, b: self.combine_fn.fn(*a, *b))
        results = (np.stack(own, self.axis) for own in zip(*slices, strict=True))
        return [self.to_tensor(own, each.dtype) for own, each in zip(results, tensors, strict=True)]

    monkeypatch.setattr(ScanOps, "generic_scan", scan)


def compiled(function, *arguments):
    """The result of `function`, through JSON, from a process in which Triton does not interpret."""
    code = "import json, runpy, sys; path, name, given = sys.argv[1:]; "
    code += "print(json.dumps(runpy.run_path(path)[name](*json.loads(given))))"
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    where = function.__code__.co_filename, function.__name__, json.dumps(arguments)
    done = subprocess.run(
        [sys.executable, "-c", code, *where], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
