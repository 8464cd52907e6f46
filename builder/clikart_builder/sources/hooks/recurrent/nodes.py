"""The two recurrences that all others are written in: as nodes while tracing, or else computed."""

import torch
from torch import Tensor

from clikart_builder.graph.recurrent import CONVOLUTION, DOMAIN, LINEAR_ATTENTION
from clikart_builder.sources.hooks.base import emit_node
from clikart_plugins.ops.recurrent.params import CausalConvParams, LinearAttentionParams
from clikart_plugins.ops.recurrent.reference import attend, convolve

STATE_SHAPE = "state_shape"
"""An attribute that lasts until the hook has given the node its state's input and output."""


def _traced() -> bool:
    return torch.jit.is_tracing() or torch.compiler.is_exporting()


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, dilation: int = 1, silu: bool = False
) -> Tensor:
    """Of x `[B, C, T]`, with the weight `[C, taps]`."""
    channels, taps = map(int, weight.shape)
    if not _traced():
        op = CausalConvParams(channels=channels, taps=taps, dilation=dilation, silu=silu)
        weights = {"weight": weight.T, "bias": torch.zeros(channels) if bias is None else bias}
        return convolve(op, x.new_zeros(len(x), *op.state_shape), x.mT, **weights)[0].mT
    attributes: dict = {"activation": "silu" if silu else "none"}
    attributes |= {STATE_SHAPE: [channels, (taps - 1) * dilation]}
    attributes |= {"dilation": dilation} if dilation > 1 else {}
    return emit_node(CONVOLUTION, [x, weight.unsqueeze(1), bias], [x], DOMAIN, **attributes)[0]


def latest(x: Tensor, count: int) -> Tensor:
    """`[B, T, count, C]`: the latest rows of x `[B, T, C]` at each token, oldest first."""
    channels = int(x.shape[-1])
    picks = torch.eye(count)[:-1].repeat_interleave(channels, dim=0)
    earlier = convolution(x.repeat(1, 1, count - 1).transpose(1, 2), picks, None).transpose(1, 2)
    return torch.cat([earlier, x], dim=-1).reshape(x.shape[0], x.shape[1], count, channels)


def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """q, k and v are `[B, T, heads, size]`, `decay` that or `[B, T, heads]`, as `beta` is."""
    key_heads, key_dim, heads, value_dim = map(int, (*k.shape[2:], *v.shape[2:]))
    if not _traced():
        op = LinearAttentionParams(
            heads=heads,
            key_heads=key_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            scale=scale,
            delta=beta is not None,
            decay_per_key=decay.ndim == 4,
        )
        gates = (x.reshape(*v.shape[:3], -1) for x in (decay, decay if beta is None else beta))
        return attend(op, v.new_zeros(len(v), *op.state_shape), v, q, k, *gates)[0]
    flat = [x.reshape(v.shape[0], v.shape[1], -1) for x in (q, k, v, decay)]
    attributes: dict = {"q_num_heads": key_heads, "kv_num_heads": heads, "scale": scale}
    attributes |= {STATE_SHAPE: [heads, key_dim, value_dim]}
    attributes |= {"update_rule": "gated" if beta is None else "gated_delta"}
    inputs = [*flat[:3], None, flat[3], beta]
    (out,) = emit_node(LINEAR_ATTENTION, inputs, [flat[2]], DOMAIN, **attributes)
    return out.reshape(v.shape[0], v.shape[1], heads, value_dim)
