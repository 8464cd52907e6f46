"""Stand-ins for the functions through which transformers calls causal-conv1d, FLA and mamba-ssm.

Every model's file has its own copy of them, with those libraries' signatures. Each starts from an
empty state, as it would in a first step: the nodes get their own states later.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from clikart_builder.sources.hooks.recurrent.nodes import convolution, latest, linear_attention

_BATCH, _TOKENS = 2, 19


def causal_conv(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    silu = activation in ("silu", "swish")
    out = convolution(hidden_states, weight, bias, dilation=dilation, silu=silu)
    return out if silu or activation is None else ACT2FN[activation](out)


def dynamic_conv(
    hidden_states: Tensor, static_weight: Tensor, dynamic_weights: Tensor, **_: Any
) -> Tensor:
    """Each token adds its own taps for each head. Both kinds come newest first."""
    heads, taps = map(int, dynamic_weights.shape[2:])
    x = hidden_states.transpose(1, 2)
    rows = latest(x, taps).reshape(x.shape[0], x.shape[1], taps, heads, -1)
    weights = static_weight.reshape(taps, heads, -1) + dynamic_weights.transpose(2, 3)[..., None]
    return sum(rows[:, :, taps - 1 - tap] * weights[:, :, tap] for tap in range(taps)).flatten(2)  # type: ignore[union-attr]


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    if use_qk_l2norm_in_kernel:
        query, key = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (query, key))
    return linear_attention(query, key, value, g, beta, int(key.shape[-1]) ** -0.5), None


def chunk_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    return_final_states: bool = False,
    **_: Any,
) -> Any:
    """Mamba 2."""
    dt = _step_sizes(dt, dt_bias, dt_softplus).clamp(min=dt_limit[0])
    dt = dt.clamp(max=dt_limit[1]) if dt_limit[1] < float("inf") else dt
    out = linear_attention(C, B, hidden_states * dt[..., None], dt * A)
    out = out if D is None else out + D[:, None] * hidden_states
    return (out, _NO_STATE) if return_final_states else out


def selective_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **_: Any,
) -> Any:
    """Mamba 1, whose tensors have their tokens last."""
    x, dt, keys, queries = (part.transpose(1, 2) for part in (hidden_states, dt, B, C))
    dt = _step_sizes(dt, delta_bias, delta_softplus)
    values, decay = (x * dt)[..., None], dt[..., None] * A
    out = linear_attention(queries[:, :, None], keys[:, :, None], values, decay).flatten(2)
    out = out if D is None else out + D * x
    out = (out if z is None else out * functional.silu(z.transpose(1, 2))).transpose(1, 2)
    return (out, _NO_STATE) if return_last_state else out


_NO_STATE = torch.zeros(1)
"""Callers stack and copy a last state before they hand it to the cache, which drops it."""


def _step_sizes(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias
    return functional.softplus(dt) if softplus else dt


class StandIn(NamedTuple):
    function: Callable[..., Any]
    parameters: tuple[str, ...]
    """The leading ones, by which the original is known."""
    examples: list[dict[str, Any]]
    """The original must take at least one. Shapes stand for random tensors."""


def _heads(*sizes: int) -> torch.Size:
    return torch.Size([_BATCH, _TOKENS, *sizes])


def _channels(size: int) -> torch.Size:
    return torch.Size([_BATCH, size, _TOKENS])


_SIZE = torch.Size
_CONV = {"hidden_states": _channels(6), "weight": _SIZE([6, 3]), "bias": _SIZE([6])}
_DELTA = {name: _heads(2, 8) for name in ("query", "key", "value")}
_DELTA |= {"beta": _heads(2)}
_MAMBA = {"hidden_states": _channels(6), "dt": _channels(6), "A": _SIZE([6, 4])}
_MAMBA |= {"B": _channels(4), "C": _channels(4), "D": _SIZE([6]), "z": _channels(6)}
_MAMBA_2 = {"hidden_states": _heads(4, 8), "dt": _heads(4), "A": _SIZE([4])}
_MAMBA_2 |= {"B": _heads(2, 5), "C": _heads(2, 5), "D": _SIZE([4]), "dt_bias": _SIZE([4])}
_DYNAMIC = {"hidden_states": _channels(6), "static_weight": _SIZE([3, 6])}

STAND_INS = [
    StandIn(causal_conv, ("hidden_states", "weight", "bias"), [_CONV | {"activation": "silu"}]),
    StandIn(
        dynamic_conv,
        ("hidden_states", "static_weight", "dynamic_weights", "kwargs"),
        [_DYNAMIC | {"dynamic_weights": _heads(2, 3)}],
    ),
    StandIn(
        delta_rule,
        ("query", "key", "value", "g", "beta", "chunk_size"),
        [_DELTA | {"g": g, "use_qk_l2norm_in_kernel": True} for g in (_heads(2), _heads(2, 8))],
    ),
    StandIn(
        chunk_scan,
        ("hidden_states", "dt", "A", "B", "C", "chunk_size"),
        [_MAMBA_2 | {"chunk_size": 8, "dt_softplus": True, "dt_limit": (0.3, 1.5)}],
    ),
    StandIn(
        selective_scan,
        ("hidden_states", "dt", "A", "B", "C", "D"),
        [_MAMBA | {"delta_bias": _SIZE([6]), "delta_softplus": True}],
    ),
]


def equals(original: Callable[..., Any], stand_in: StandIn) -> bool:
    """On random input, in which decays are negative and update rates positive."""
    generator = torch.Generator().manual_seed(0)

    def draw(name: str, shape: torch.Size) -> Tensor:
        if name in ("A", "g", "beta"):
            return torch.rand(shape, generator=generator) * (1 if name == "beta" else -1)
        return torch.randn(shape, generator=generator)

    verdicts = []
    for example in stand_in.examples:
        given = {n: draw(n, x) if isinstance(x, torch.Size) else x for n, x in example.items()}
        try:
            theirs = original(**given)
        except (RuntimeError, IndexError, ValueError):  # It takes the other example's shapes.
            continue
        theirs, ours = (
            x[0] if isinstance(x, tuple) else x for x in (theirs, stand_in.function(**given))
        )
        verdicts.append(ours.shape == theirs.shape and torch.allclose(ours, theirs, 1e-3, 1e-4))
    return bool(verdicts) and all(verdicts)
