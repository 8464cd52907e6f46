"""Finds the tensor behind an address, and imitates CUDA graph capture on the CPU."""

import weakref
from contextlib import contextmanager
from math import prod

import torch

from clikart_trt.backends import cuda_graphs
from tests.shim import ShimLauncher

ALIGNMENT = 256
_storages = weakref.WeakValueDictionary()
_recording = None


def watch(monkeypatch):
    """Notes the storage of every tensor whose address is taken."""
    real = torch.Tensor.data_ptr

    def data_ptr(tensor):
        _storages[real(tensor)] = tensor.untyped_storage()
        if _recording is not None:  # A graph's memory pool outlives the tensors made in capture.
            _recording.pool.append(tensor.untyped_storage())
        return real(tensor)

    monkeypatch.setattr(torch.Tensor, "data_ptr", data_ptr)


def is_aligned(address):
    """torch aligns a CPU storage to 64 bytes only, so there the offset into it counts too."""
    storage = _storages.get(address)
    start = storage.data_ptr() if storage is not None and storage.device.type == "cpu" else 0
    return address % ALIGNMENT == 0 or (address - start) % ALIGNMENT == 0


def tensor_at(address, shape, dtype, device):
    if not prod(shape):
        return torch.empty(shape, dtype=dtype, device=device)
    storage = _storages.get(address)
    assert storage is not None, f"{address:#x} is not in a live tensor"
    assert storage.device.type == device, f"{address:#x} is on {storage.device}, not on {device}"
    offset = address - storage.data_ptr()
    assert offset + prod(shape) * dtype.itemsize <= storage.nbytes(), f"{address:#x} is too short"
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    return tensor.set_(storage, offset // dtype.itemsize, shape)


def capturing():
    on_gpu = torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()
    return on_gpu or _recording is not None


def submit(work):
    """Does `work` now or, in an imitated capture, at every replay."""
    if _recording is None:
        work()
    else:
        _recording.work.append(work)


class ImitatedGraph:
    def __init__(self):
        self.work, self.pool, self.replays = [], [], 0

    def replay(self):
        self.replays += 1
        for work in self.work:
            work()


def imitate_capture(monkeypatch):
    """Makes `CudaGraphs` capture on the CPU, with the double, the shim and Triton's interpreter as
    its device.

    As on a GPU, nothing runs during capture, and a replay runs no Python of ours: every shape,
    address and kernel argument stays as it was captured.
    """
    from triton.runtime.interpreter import GridExecutor

    @contextmanager
    def capture(graph, *, pool, stream, capture_error_mode):
        global _recording
        _recording = graph
        try:
            yield
        finally:
            _recording = None

    def load(*arguments, real=ShimLauncher.load, **sizes):
        kernel = real(*arguments, **sizes)

        def launch(grid, args, stream):
            frozen = type(args).from_buffer_copy(args)
            submit(lambda: kernel(grid, frozen, stream))

        return launch

    def interpret(*arguments, real=GridExecutor.__call__, **constants):
        submit(lambda: real(*arguments, **constants))

    monkeypatch.setattr(ShimLauncher, "load", load)
    monkeypatch.setattr(GridExecutor, "__call__", interpret)
    monkeypatch.setattr(cuda_graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", ImitatedGraph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *device: None)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda *device: None)
