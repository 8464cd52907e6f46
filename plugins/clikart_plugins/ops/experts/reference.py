"""The experts in PyTorch, in float32: the op's definition.

Weights stay as they are stored. Only the chosen experts' are widened, a few rows at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial

import torch
from torch.nn import functional

from clikart_plugins.ops.experts.params import Activation, ExpertsParams, Matrices

Weights = Mapping[str, torch.Tensor]
Product = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""`product(x, experts, counts)`: each of `experts` in turn takes so many of the rows of x."""

_AT_ONCE = 1 << 19
"""Widened weights. They are still in the processor's cache when the product reads them."""
_FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "identity": lambda x: x,
    "relu": torch.relu,
    "relu2": lambda x: x.relu().square(),
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def plain_experts(
    op: ExpertsParams,
    x: torch.Tensor,
    choices: torch.Tensor,
    *,
    weights: Weights,
    narrow: Callable[[torch.Tensor], torch.Tensor] = lambda inner: inner,
) -> torch.Tensor:
    """float32 `[T, top_k, width]`."""

    def product(
        name: str, x: torch.Tensor, experts: torch.Tensor, counts: torch.Tensor
    ) -> torch.Tensor:
        matrices, sizes = op.matrices[name], counts.tolist()
        own = {part: weights[f"{name}.{part}"] for part in matrices.weights(op.experts)}
        result = x.new_empty(matrices.rows, len(x))
        for expert, taken, made in zip(
            experts.tolist(), x.split(sizes), result.split(sizes, dim=1), strict=True
        ):
            made.copy_(_product(matrices, {p: w[expert] for p, w in own.items()}, taken))
        return result.T

    return with_products(op, x, choices, {n: partial(product, n) for n in op.matrices}, narrow)


def with_products(
    op: ExpertsParams,
    x: torch.Tensor,
    choices: torch.Tensor,
    products: Mapping[str, Product],
    narrow: Callable[[torch.Tensor], torch.Tensor] = lambda inner: inner,
) -> torch.Tensor:
    """The op, given the product with each of its `matrices`."""
    named, order = choices.flatten().sort(stable=True)
    valid = (named >= 0) & (named < op.experts)
    order, runs = order[valid], named[valid].unique_consecutive(return_counts=True)
    rows = x.flatten(0, -2)[order if op.input_per_choice else order // op.top_k].float()
    result = products["up"](rows, *runs)
    if op.down:
        apart = op.gating == "apart"
        gate, up = (products["gate"](rows, *runs), result) if apart else split(op, result)
        result = products["down"](narrow(activate(op.activation, gate, up)).contiguous(), *runs)
    out = result.new_zeros(choices.numel(), op.width)
    out[order] = result
    return out.view(*choices.shape, op.width)


def split(op: ExpertsParams, both: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The gate and up columns of one product. Without a gate, all go through the function."""
    if op.gating == "none":
        return both, None
    gate, up = both.chunk(2, dim=-1) if op.gating == "halves" else (both[:, ::2], both[:, 1::2])
    return gate, up


def activate(how: Activation, gate: torch.Tensor, up: torch.Tensor | None) -> torch.Tensor:
    if how.limit is not None and not how.limit_after:
        gate = gate.clamp(max=how.limit)
    swish = how.function == "swish"
    gate = gate * (how.alpha * gate).sigmoid() if swish else _FUNCTIONS[how.function](gate)
    if how.limit is not None and how.limit_after:
        gate = gate.clamp(max=how.limit)
    if up is None:
        return gate
    return gate * ((up if how.limit is None else up.clamp(-how.limit, how.limit)) + how.offset)


def _product(matrices: Matrices, own: Weights, x: torch.Tensor) -> torch.Tensor:
    """One expert's matrix times `x.T`: `[rows, len(x)]`."""
    values, out = own["values"], x.new_empty(matrices.rows, len(x))
    if matrices.element == "float":
        step = matrices.rows if values.dtype == x.dtype else max(1, _AT_ONCE // matrices.columns)
        for part, made in zip(values.split(step), out.split(step), strict=True):
            torch.mm(part.float(), x.T, out=made)
    else:
        scales = own["scales"]
        scales = scales.float() if scales.is_floating_point() else _decode(matrices.scales, scales)
        scales = (scales * own["factors"]).repeat_interleave(matrices.block[0], 0)
        zeros = own["zeros"].repeat_interleave(matrices.block[0], 0) if matrices.zeros else None
        blocks, block = matrices.grid[1], matrices.block[1]
        # Zeros fill up a short last block.
        padded = functional.pad(x, (0, blocks * block - matrices.columns)).T
        step = max(1, _AT_ONCE // matrices.columns)
        for start in range(0, matrices.rows, step):
            rows = slice(start, min(start + step, matrices.rows))
            wide = _decode(matrices.element, values[rows])
            if spare := blocks * block - wide.shape[1]:
                wide = functional.pad(wide, (0, spare))
            wide = wide.view(-1, blocks, block)
            if zeros is not None:
                wide -= zeros[rows, :, None]
            torch.mm(wide.mul_(scales[rows, :, None]).flatten(1), padded, out=out[rows])
    return out.add_(own["bias"][:, None]) if matrices.bias else out


def _decode(element: str, codes: torch.Tensor) -> torch.Tensor:
    """uint8 `[rows, bytes]` to float32 `[rows, values]`."""
    if element == "int8":
        return codes.view(torch.int8).float()
    found = _table(element, codes.device).index_select(0, codes.flatten().int())
    return found.view(torch.float32).view(len(codes), -1)


@cache
def _table(element: str, device: torch.device) -> torch.Tensor:
    """What each byte stands for. Two float32 values are held as one int64, for one look-up."""
    byte = torch.arange(256)
    if element in ("fp8", "e4m3"):
        return byte.byte().view(torch.float8_e4m3fn).float().to(device)
    if element == "e8m0":
        return torch.exp2(byte - 127.0).to(device)
    sizes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    nibbles = (
        [*sizes, *(-size for size in sizes)] if element == "fp4" else [*range(8), *range(-8, 0)]
    )
    pairs = torch.tensor(nibbles, dtype=torch.float32)[torch.stack([byte & 15, byte >> 4], dim=1)]
    return pairs.view(torch.int64).flatten().to(device)
