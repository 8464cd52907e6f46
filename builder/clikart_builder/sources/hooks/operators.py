"""Operators that ONNX lacks, or that the tracer gets wrong, in terms of plainer ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from clikart_builder.sources.hooks.base import Hook


class _Complex:
    """Two real tensors. It has what rotary embeddings do with a complex one."""

    def __init__(self, real: torch.Tensor, imag: torch.Tensor) -> None:
        self.real, self.imag, self.device = real, imag, real.device

    def _each(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "_Complex":
        return _Complex(change(self.real), change(self.imag))

    def __mul__(self, other: Any) -> "_Complex":
        if not isinstance(other, _Complex):
            return self._each(lambda part: part * other)
        return _Complex(
            self.real * other.real - self.imag * other.imag,
            self.real * other.imag + self.imag * other.real,
        )

    def __getitem__(self, index: Any) -> "_Complex":
        return self._each(lambda part: part[index])

    def unsqueeze(self, axis: int) -> "_Complex":
        return self._each(lambda part: part.unsqueeze(axis))

    def to(self, device: torch.device) -> "_Complex":
        return self


def _rms_norm(x: Any, shape: Any, weight: Any = None, eps: float | None = None) -> torch.Tensor:
    square = x.pow(2).mean(tuple(range(-len(shape), 0)), keepdim=True)
    normed = x * torch.rsqrt(square + (torch.finfo(x.dtype).eps if eps is None else eps))
    return normed if weight is None else normed * weight


def _cumsum(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.cumsum(x.long() if x.dtype == torch.bool else x, *args, **kwargs)


def _scatter(x: Any, dim: int, index: Any, src: Any = None, **kwargs: Any) -> torch.Tensor:
    given = [] if src is None else [int(src) if isinstance(src, bool) else src]
    return torch._C.TensorBase.scatter_(x, dim, index, *given, **kwargs)


def _unflatten(x: Any, dim: int, sizes: Any) -> torch.Tensor:
    dim %= x.ndim
    return x.reshape(*x.shape[:dim], *sizes, *x.shape[dim + 1 :])


def _repeat_interleave(x: Any, repeats: Any, dim: int | None = None, **kwargs: Any) -> torch.Tensor:
    """Given a negative `dim`, the tracer changes every constant of that value in the graph."""
    if dim is None or not isinstance(repeats, int):
        return torch._C.TensorBase.repeat_interleave(x, repeats, dim and dim % x.ndim, **kwargs)
    dim %= x.ndim
    copies = x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], repeats, *x.shape[dim + 1 :])
    return copies.reshape(*x.shape[:dim], x.shape[dim] * repeats, *x.shape[dim + 1 :])


class PlainOperators(Hook):
    @contextmanager
    def tracing(self) -> Iterator[None]:
        with (
            patch.multiple(
                torch,
                repeat_interleave=_repeat_interleave,
                polar=lambda size, angle: _Complex(size * angle.cos(), size * angle.sin()),
                view_as_complex=lambda pairs: _Complex(pairs[..., 0], pairs[..., 1]),
                view_as_real=lambda number: torch.stack([number.real, number.imag], dim=-1),
            ),
            patch.multiple(
                torch.Tensor,
                cumsum=_cumsum,
                scatter_=_scatter,
                unflatten=_unflatten,
                repeat_interleave=_repeat_interleave,
            ),
            patch.object(torch.nn.functional, "rms_norm", _rms_norm),
        ):
            yield
