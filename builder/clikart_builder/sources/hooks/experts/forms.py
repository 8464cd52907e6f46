"""The ways in which modules hold experts, each known by its structure.

A form yields what the module's `forward` might be in terms of `grouped`, with arguments to try it
on. It only guesses: the hook keeps a guess that equals the module.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from inspect import signature
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from clikart_builder.sources.hooks.experts.grouped import grouped

Guesses = Iterator[tuple[Callable[..., Any], tuple[Tensor, ...]]]


def interface(module: Any) -> Guesses:
    """transformers' experts interface."""
    if not _has(module, "has_gate", "has_bias", "is_transposed", "down_proj"):
        return
    first = "gate_up_proj" if module.has_gate else "up_proj"

    def forward(hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        choices, shares = _routing((*routing, *named.values()))

        def product(x: Tensor, name: str) -> Tensor:
            bias = getattr(module, f"{name}_bias") if module.has_bias else None
            weights = getattr(module, name)
            return grouped(x, weights, choices, bias, inputs_first=module.is_transposed)

        inner = product(hidden_states[:, None], first)
        out = product(
            module._apply_gate(inner) if module.has_gate else module.act_fn(inner), "down_proj"
        )
        if getattr(module, "has_post_expert_norm", False):
            out = module._apply_post_expert_norm(out.flatten(0, 1), choices.flatten()).view_as(out)
        return _mix(out, shares)

    experts, *sizes = getattr(module, first).shape
    yield forward, _routed_tokens(sizes[not module.is_transposed], experts)


def flat_matrices(module: Any) -> Guesses:
    """All experts' rows in three matrices, as in DBRX."""
    mlp: Any = getattr(module, "mlp", None)
    if not (_has(module, "num_experts") and _has(mlp, "w1", "v1", "w2", "activation_fn")):
        return
    width = mlp.w1.shape[1]

    def forward(hidden_states: Tensor, *routing: Tensor) -> Tensor:
        choices, shares = _routing(routing)
        gate, up, down = (w.view(module.num_experts, -1, width) for w in (mlp.w1, mlp.v1, mlp.w2))
        x = hidden_states.reshape(-1, 1, width)
        inner = mlp.activation_fn(grouped(x, gate, choices)) * grouped(x, up, choices)
        out = _mix(grouped(inner, down, choices, inputs_first=True), shares)
        return out.view(hidden_states.shape[0], -1, width)

    yield forward, _routed_tokens(width, module.num_experts)


def scaled_inputs(block: Any) -> Guesses:
    """Every expert gets every token, times a score that is 0 unless chosen, as in Llama 4."""
    experts: Any = getattr(block, "experts", None)
    if not _has(block, "router", "shared_expert", "top_k") or _has(experts, "has_gate"):
        return
    if not _has(experts, "gate_up_proj", "down_proj", "act_fn"):
        return
    width = experts.gate_up_proj.shape[1]

    def forward(hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, width)
        scores, logits = block.router(x)
        shares, choices = scores.topk(block.top_k)
        product = partial(grouped, choices=choices, inputs_first=True)
        gate, up = product(x[:, None] * shares[..., None], experts.gate_up_proj).chunk(2, dim=-1)
        out = product(experts.act_fn(gate) * up, experts.down_proj)
        return block.shared_expert(x) + out.sum(1), logits

    yield forward, (_tokens(width),)


def sorted_tokens(block: Any) -> Guesses:
    """A router sorts the tokens for two stacks of matrices, as in JetMoE and older Granite."""
    if not _has(block, "input_linear", "output_linear", "router", "activation"):
        return
    width = block.input_linear.weight.shape[-1]

    def forward(hidden_states: Tensor, *, with_logits: bool) -> Any:
        x = hidden_states.reshape(-1, width)
        choices, shares, logits = _top_then_softmax(block.router, x)
        gate, up = grouped(x[:, None], block.input_linear.weight, choices).chunk(2, dim=-1)
        out = grouped(block.activation(gate) * up, block.output_linear.weight, choices)
        out = _plus_bias(block, _mix(out, shares).view_as(hidden_states))
        return (out, logits) if with_logits else out

    for with_logits in (False, True):
        yield partial(forward, with_logits=with_logits), (_tokens(width),)


def listed(block: Any) -> Guesses:
    """A list of small networks under a loop, as in most code from before transformers 5."""
    experts = block if isinstance(block, nn.ModuleList) else getattr(block, "experts", None)
    if not isinstance(experts, nn.ModuleList) or len({*map(type, experts)}) != 1:
        return
    linears = {name: m for name, m in experts[0].named_modules() if isinstance(m, nn.Linear)}
    if not linears or {*experts[0].parameters()} - {
        p for m in linears.values() for p in m.parameters()
    }:
        return
    width = next(iter(linears.values())).in_features

    def mixture(x: Tensor, *routing: Tensor) -> Tensor:
        """The first expert's own code, with each of its products made a grouped one."""
        choices, shares = _routing(routing)
        with ExitStack() as patches:
            for name, linear in linears.items():
                same: list[Any] = [expert.get_submodule(name) for expert in experts]
                bias = None if linear.bias is None else [each.bias for each in same]
                weights = [each.weight for each in same]
                product = partial(grouped, weights=weights, choices=choices, bias=bias)
                patches.enter_context(patch.object(linear, "forward", product))
            return _mix(experts[0](x[:, None]), shares)

    if len(signature(block.forward).parameters) == 3:
        yield mixture, _routed_tokens(width, len(experts))
    elif gate := getattr(block, "gate", None) or getattr(block, "router", None):

        def forward(hidden_states: Tensor, *, normalize: bool, with_logits: bool) -> Any:
            x = hidden_states.reshape(-1, width)
            if isinstance(gate, nn.Linear):
                logits = gate(x)
                shares, choices = logits.softmax(-1).topk(block.top_k)
            else:
                logits, (choices, shares) = None, _routing(gate(hidden_states)[:2])
            out = mixture(
                x, choices, shares / shares.sum(-1, keepdim=True) if normalize else shares
            )
            out = _plus_shared(block, x, out).view_as(hidden_states)
            return (out, logits) if with_logits else out

        for normalize in (False, True):
            for with_logits in (False, True):
                guess = partial(forward, normalize=normalize, with_logits=with_logits)
                yield guess, (_tokens(width),)


def attention_experts(attention: Any) -> Guesses:
    """Experts make the queries and take the result, under one routing, as in JetMoE."""
    block = getattr(attention, "experts", None)
    if block is None or not _has(block, "map", "reduce", "input_linear", "output_linear", "router"):
        return
    own = attention.forward

    def spread(hidden_states: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
        x = hidden_states.flatten(0, 1)
        choices, shares, logits = _top_then_softmax(block.router, x)
        out = grouped(x[:, None], block.input_linear.weight, choices)
        return out.view(*hidden_states.shape[:2], *out.shape[1:]), logits, (choices, shares)

    def gather(heads: Tensor, routing: tuple[Tensor, Tensor]) -> Tensor:
        out = _mix(grouped(heads.flatten(0, 1), block.output_linear.weight, routing[0]), routing[1])
        return _plus_bias(block, out.view(*heads.shape[:2], -1))

    def forward(*arguments: Any, **named: Any) -> Any:
        with patch.object(block, "map", spread), patch.object(block, "reduce", gather):
            return own(*arguments, **named)

    x = _tokens(block.input_linear.weight.shape[-1])
    angles = torch.ones(*x.shape[:2], attention.head_dim)
    yield forward, (x, None, (angles, angles))  # type: ignore[misc]


FORMS = (interface, flat_matrices, scaled_inputs, sorted_tokens, listed, attention_experts)


def _has(module: Any, *names: str) -> bool:
    return all(hasattr(module, name) for name in names)


def _routing(pair: tuple[Tensor, ...]) -> list[Tensor]:
    """The choices and then their shares, whichever way round they came."""
    return sorted(pair, key=torch.is_floating_point)


def _mix(out: Tensor, shares: Tensor) -> Tensor:
    return (out * shares[..., None]).sum(1)


def _top_then_softmax(router: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logits = router.layer(x)
    top, choices = logits.topk(router.top_k)
    return choices, top.softmax(-1), logits


def _plus_bias(block: Any, out: Tensor) -> Tensor:
    return out + block.bias if _has(block, "bias") else out


def _plus_shared(block: Any, x: Tensor, out: Tensor) -> Tensor:
    shared = getattr(block, "shared_expert", None) or getattr(block, "shared_experts", None)
    if shared is None:
        return out
    gate = getattr(block, "shared_expert_gate", None)
    return out + (shared(x) if gate is None else gate(x).sigmoid() * shared(x))


def _tokens(width: int) -> Tensor:
    return torch.randn(1, 3, width, generator=torch.Generator().manual_seed(0))


def _routed_tokens(width: int, experts: int) -> tuple[Tensor, ...]:
    choices = torch.tensor([[0, -1], [-1, 1], [1, 0]]) % experts
    return _tokens(width)[0], choices, torch.linspace(0.1, 0.9, 6).view(3, 2)
