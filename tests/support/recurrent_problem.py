"""Recurrent ops on a real cache, and their definitions, token by token in float64."""

import torch

from clikart_plugins.ops.recurrent.params import (
    CausalConvParams,
    LinearAttentionParams,
    SelectiveScanParams,
)
from clikart_trt import KVCache


def linear(heads=2, key_heads=2, key_dim=16, value_dim=16, **options):
    sizes = {"heads": heads, "key_heads": key_heads, "key_dim": key_dim, "value_dim": value_dim}
    return LinearAttentionParams(**sizes, **{"scale": 0.5, "delta": True} | options)


OPS = {
    "convolution": CausalConvParams(channels=136, taps=4, silu=True),
    "dilated": CausalConvParams(channels=6, taps=3, dilation=2),
    "gated delta": linear(key_heads=1, key_dim=24, value_dim=40),
    "decay per key": linear(heads=1, key_heads=1, value_dim=8, decay_per_key=True),
    "mamba 2": linear(key_heads=1, delta=False),
    "mamba 1": SelectiveScanParams(channels=20, size=3),
}
# As Qwen3.5, Kimi Linear, Nemotron-H, Falcon-H1 and Jamba have them.
REAL = {
    "real convolution": CausalConvParams(channels=8192, taps=4, silu=True),
    "real gated delta": linear(32, 16, 128, 128),
    "real decay per key": linear(32, 32, 128, 128, decay_per_key=True),
    "real mamba 2": linear(128, 8, 128, 64, delta=False),
    "wide mamba 2": linear(24, 1, 256, 128, delta=False),
    "real mamba 1": SelectiveScanParams(channels=8192, size=16),
}


def random_weights(op, device="cpu"):
    weights = {name: torch.randn(own.shape, device=device) for name, own in op.weights.items()}
    return {name: -w.exp() if name == "rate" else w for name, w in weights.items()}


def random_inputs(op, tokens, dtype, device="cpu"):
    """Decays range from next to none to wiping the state."""
    inputs = []
    for name, shape in zip(op.inputs, op.input_shapes, strict=True):
        x = torch.randn(tokens, *shape, device=device)
        if name in ("decay", "dt"):
            x = (3 * x - 4).exp() * (-1 if name == "decay" else 1)
        elif name == "beta":
            x = 2 * x.sigmoid()
        elif name == "k":
            x = torch.nn.functional.normalize(x, dim=-1)
        inputs.append(x.to(dtype))
    return inputs


def token_by_token(op, inputs, weights):
    """The outputs `[T, ...]`, and the last state."""
    state, outs = inputs[0].new_zeros(op.state_shape, dtype=torch.float64), []
    for token in zip(*(x.double() for x in inputs), strict=True):
        if isinstance(op, CausalConvParams):
            window = torch.cat([state, token[0][None]])
            out = (window[:: op.dilation] * weights["weight"]).sum(0) + weights["bias"]
            state, out = window[1:], out * out.sigmoid() if op.silu else out
        elif isinstance(op, SelectiveScanParams):
            v, q, k, dt = token
            state = (dt[:, None] * weights["rate"]).exp() * state + v[:, None] * k
            out = state @ q
        else:
            v, q, k, decay, beta = token
            q, k = (x.repeat_interleave(op.heads // op.key_heads, 0)[..., None] for x in (q, k))
            state = decay.exp()[..., None] * state
            state = state + k * (beta * (v - (state * k).sum(1)) if op.delta else v)[:, None]
            out = op.scale * (state * q).sum(1)
        outs.append(out)
    return torch.stack(outs), state


def make_executor(kind, ops, dtype, device, *, sequences=4, longest=256, tokens=256, **options):
    """The executor, its cache and its weights. No slot holds a number before it is written."""
    cache = KVCache([op.state("paged") for op in ops], sequences, longest, device=device, **options)
    for pool in cache.pools:
        pool.states.fill_(torch.nan)
    weights = [random_weights(op, device) for op in ops]
    return kind(ops, cache.pools, dtype=dtype, max_tokens=tokens, weights=weights), cache, weights
