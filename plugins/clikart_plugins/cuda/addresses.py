"""Lets code that takes tensors, as Triton's kernels do, run on a plugin's addresses and stream."""

import ctypes
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from math import prod
from types import SimpleNamespace

import torch


def tensor_at(
    address: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """A contiguous view of memory that the caller owns. It neither allocates nor synchronizes."""
    size = prod(shape) * dtype.itemsize
    if device.type == "cpu":
        raw = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
    else:
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
    return raw.view(dtype).view(*shape)


def on_stream(stream: int, device: torch.device) -> AbstractContextManager[object]:
    """Makes `stream` and its device torch's current ones, on which Triton launches."""
    if device.type == "cpu":
        return nullcontext()
    if not stream:
        return torch.cuda.stream(torch.cuda.default_stream(device))
    return torch.cuda.stream(torch.cuda.ExternalStream(stream, device))
