"""Modules that keep a state in code of their own. The export's check proves each form."""

import inspect
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from clikart_builder.model_files import SourceError
from clikart_builder.sources.hooks.recurrent.nodes import convolution, latest, linear_attention

Forward = Callable[..., Any]
_BYTES = 3
"""Of a token id. Each is exact in any 16-bit float."""


def is_lightning(module: Any) -> bool:
    return all(hasattr(module, name) for name in ("slope_rate", "qkv_proj", "output_gate"))


def own_cache(model: Any) -> Any:
    """An empty cache of the class that a model with lightning attention insists on, or None."""
    kinds = vars(sys.modules[type(model).__module__]).values()
    return next((kind() for kind in kinds if hasattr(kind, "set_linear_cache")), None)


def lightning(module: Any) -> Forward:
    """Linear attention whose heads each decay at a fixed rate."""
    heads, slopes = len(module.slope_rate), module.slope_rate
    if not torch.allclose(module.decay_factors(slopes)[0], module.query_decay, rtol=1e-5):
        raise SourceError(
            "The checkpoint's lightning attention has rounded decay tables that are no powers of "
            "its slopes, so no recurrence equals it. It needs slope_rate and the *_decay tensors "
            "in float32, as the model computes them."
        )

    def forward(hidden_states: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Any:
        qkv = _masked(module.act_fn(module.qkv_proj(hidden_states)), attention_mask)
        q, k, v = qkv.reshape(*qkv.shape[:2], heads, -1).split(module.head_dim, dim=-1)
        decay = -slopes.reshape(1, 1, heads).expand(*qkv.shape[:2], heads)
        out = module.norm(linear_attention(q, k, v, decay).flatten(2))
        return module.out_proj(module.output_gate(hidden_states).sigmoid() * out), None

    return forward


def is_griffin(module: Any) -> bool:
    return hasattr(module, "conv_1d") and hasattr(getattr(module, "rg_lru", None), "_rnn_scan")


def griffin(module: Any) -> Forward:
    """A convolution and a gated linear recurrence, whose states the module would keep itself."""
    original, conv = module.forward, module.conv_1d

    def convolve(x: Tensor) -> Tensor:
        return convolution(x, conv.weight[:, 0], conv.bias)

    def scan(hidden_states: Tensor, recurrent_gate: Tensor, reset: Tensor, **_: Any) -> Any:
        """A selective scan with a state of size 1."""
        dt = (recurrent_gate * ~reset).clamp(min=1e-30).log()[..., None]
        ones = dt[:, :, :1] * 0 + 1
        decay = dt * torch.ones(int(dt.shape[2]), 1)
        return linear_attention(ones, ones, hidden_states[..., None], decay).flatten(2), None

    def forward(input_states: Tensor, position_ids: Tensor, *_: Any, **__: Any) -> Any:
        with (
            patch.object(conv, "forward", convolve),
            patch.object(module.rg_lru, "_rnn_scan", scan),
        ):
            return original(input_states, position_ids, None, use_cache=False)

    return forward


def is_windowed(module: Any) -> bool:
    """Whether it puts its own latest inputs in the cache, for no convolution function."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    names = code.co_names if code else ()
    return "update_conv_state" in names and not any("causal_conv1d" in name for name in names)


def windowed(module: Any) -> Forward | None:
    """Its result for a token depends on the last few alone. So each token gets its own short
    sequence of those, which the module takes with no cache."""
    kept = getattr(module, "context_len", None) or getattr(module, "conv_kernel_size", None)
    if not isinstance(kept, int):
        return None
    original = module.forward

    def forward(*args: Any, conv_mask: Tensor | None = None, **kwargs: Any) -> Any:
        x = args[0] if args else next(iter(kwargs.values()))
        if x.is_floating_point():
            windows = latest(_masked(x, args[2] if args[2:] else conv_mask), kept + 1)
        else:
            windows = _latest_ids(x, kept + 1, module.eos_token_id)
        with patch.multiple(torch, cummax=_cummax, bitwise_xor=_xor):
            results = original(windows.flatten(0, 1), None)

        def last(result: Tensor) -> Tensor:
            return result[:, -1].reshape(x.shape[0], x.shape[1], *map(int, result.shape[2:]))

        return last(results) if isinstance(results, Tensor) else tuple(map(last, results))

    return forward


def _latest_ids(ids: Tensor, count: int, before_start: int) -> Tensor:
    """`[B, T, count]`. A state starts as zeros, so it holds each id plus 1."""
    units = 256 ** torch.arange(_BYTES)
    digits = torch.div(ids[..., None] + 1, units, rounding_mode="trunc") % 256
    held = (latest(digits.float(), count).long() * units).sum(-1)
    return torch.where(held == 0, before_start, held - 1)


def _cummax(x: Tensor, dim: int) -> Any:
    """ONNX has none, and the axis is short."""
    found = [x.select(dim, 0)]
    for index in range(1, int(x.shape[dim])):
        found.append(torch.maximum(found[-1], x.select(dim, index)))
    return SimpleNamespace(values=torch.stack(found, dim))


def _xor(a: Tensor, b: Tensor) -> Tensor:
    """Of int64 that are not negative. TensorRT has no bitwise operators, and onnxruntime sums large
    integers as floats. So the bits are compared and summed in three runs of 21."""
    runs, units = 2 ** (21 * torch.arange(3)), 2 ** torch.arange(21, dtype=torch.int32)
    a, b = ((torch.div(x[..., None], runs, rounding_mode="trunc") % 2**21).int() for x in (a, b))
    a, b = (torch.div(x[..., None], units, rounding_mode="trunc") % 2 for x in (a, b))
    parts = ((a != b).float() * units.float()).sum(-1).long() * runs
    return parts[..., 0] + parts[..., 1] + parts[..., 2]


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask[:, :, None]
