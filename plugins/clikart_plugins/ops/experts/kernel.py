"""Runs the experts on the GPU: a sort of the choices if they are many, then a launch a product."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from clikart_plugins.cuda.addresses import on_stream, tensor_at
from clikart_plugins.cuda.triton_modules import import_kernels
from clikart_plugins.errors import ClikartError
from clikart_plugins.ops.experts.params import Activation, ExpertsParams

if TYPE_CHECKING:
    from clikart_plugins.indices import IndexAddresses, StepIndices

UNSORTED_PAIRS = 256
"""Up to this many tokens times top-k, each program finds its own, and no sort is launched."""
_PARTS = ("values", "scales", "zeros", "factors", "bias")


class Tiling(NamedTuple):
    """A program's share of a product. Each fits the 99 KiB of shared memory of the smallest GPU."""

    pairs: int
    rows: int
    """Of the weights. With a gate it is at most `GATED_ROWS`, of each matrix."""
    depth: int
    warps: int
    stages: int


# Reading the weights bounds the first, so it has many small programs with deep loads: one token
# of Qwen3-30B-A3B makes 192 of them. Their 32 rows also keep it off Hopper's wgmma, with which
# Triton 3.6 has faults in unusual products. Arithmetic bounds the last.
TILINGS = (Tiling(16, 32, 128, 4, 4), Tiling(64, 128, 64, 4, 3), Tiling(128, 128, 64, 4, 3))
GATED_ROWS = 64


def tiling_for(pairs: int, experts: int) -> Tiling:
    """Where it can, an expert's pairs fit one tile, since each tile reads the whole expert."""
    if pairs <= UNSORTED_PAIRS:
        return TILINGS[0]
    return next((each for each in TILINGS if pairs <= 0.75 * each.pairs * experts), TILINGS[-1])


class KernelExperts:
    """An `Executor`. All its layers share a scratch that grows with tokens times top-k."""

    def __init__(
        self,
        ops: Sequence[ExpertsParams],
        pools: Sequence[None],
        *,
        dtype: torch.dtype,
        max_tokens: int,
        weights: Sequence[Mapping[str, torch.Tensor]],
    ) -> None:
        device = weights[0]["up.values"].device
        self._kernels = import_kernels(f"{__package__}.triton_kernels")
        self._ops, self._weights = ops, weights
        self._max_tokens, self._planned = max_tokens, max_tokens

        def integers(count: int, fill: int = 0) -> torch.Tensor:
            return torch.full([count], fill, dtype=torch.int32, device=device)

        self._tokens = integers(1, max_tokens)
        self._order = integers(max_tokens * max(op.top_k for op in ops))
        self._counts = integers(max(op.experts for op in ops) + 1)
        inner = max(op.top_k * op.down.columns if op.down else 0 for op in ops)
        self._inner = torch.empty(max_tokens * inner, dtype=dtype, device=device)

    def plan(self, step: StepIndices) -> None:
        tokens = int(step.host.cu_seqlens_q[-1])
        if tokens != self._planned:
            self._tokens.fill_(tokens)
            self._planned = tokens

    def run(self, layer: int, x: torch.Tensor, choices: torch.Tensor, out: torch.Tensor) -> None:
        """On the current stream. It neither allocates nor synchronizes."""
        op, weights, pairs = self._ops[layer], self._weights[layer], choices.numel()
        if len(x) > self._max_tokens:
            raise ClikartError(
                f"The experts have room for {self._max_tokens} tokens, not {len(x)}."
            )
        tiling, sizes = tiling_for(pairs, op.experts), {"EXPERTS": op.experts, "TOP_K": op.top_k}
        routing: list[Any] = [choices, self._tokens, None, None, pairs]
        tiles, scan = pairs, UNSORTED_PAIRS
        if pairs > UNSORTED_PAIRS:
            routing[2:4] = self._order, self._counts
            self._kernels.sort_pairs[op.experts + 1,](*routing, **sizes, SCAN=2048)
            # The last tile of each expert, and of the padding, may be short.
            tiles, scan = pairs // tiling.pairs + op.experts + 1, 1 << op.experts.bit_length()

        products = (
            {"up": (x, self._inner), "down": (self._inner, out)} if op.down else {"up": (x, out)}
        )
        for name, tensors in products.items():
            constants = _constants(op, name, tiling) | sizes | {"SCAN": scan}
            gate = "gate" if op.gating == "apart" and name == "up" else name
            stored = (weights.get(f"{own}.{part}") for own in (name, gate) for part in _PARTS)
            grid = -(-constants["WIDTH"] // constants["ROWS"]), tiles
            self._kernels.grouped_product[grid](*tensors, *routing, *stored, **constants)

    def enqueue(
        self,
        layer: int,
        tokens: int,
        x: int,
        choices: int,
        out: int,
        indices: IndexAddresses,
        stream: int,
    ) -> None:
        """`run` on device addresses."""
        op, device = self._ops[layer], self._inner.device
        rows = op.top_k if op.input_per_choice else 1
        with on_stream(stream, device):
            self.run(
                layer,
                tensor_at(x, (tokens, rows, op.up.columns), self._inner.dtype, device),
                tensor_at(choices, (tokens, op.top_k), torch.int32, device),
                tensor_at(out, (tokens, op.top_k, op.width), self._inner.dtype, device),
            )


def _constants(op: ExpertsParams, name: str, tiling: Tiling) -> dict[str, Any]:
    matrices, first = op.matrices[name], name == "up"
    gating, how = (op.gating, op.activation) if first else ("none", Activation())
    whole_rows = matrices.grid[1] == 1
    return {
        "PAIRS_PER_INPUT": op.top_k if first and not op.input_per_choice else 1,
        "N": matrices.rows,
        "K": matrices.columns,
        "WIDTH": op.down.columns if first and op.down else matrices.rows,
        "GATING": gating,
        "ELEMENT": matrices.element,
        "SCALES": matrices.scales,
        "BLOCK_N": matrices.block[0],
        "BLOCK_K": matrices.block[1],
        "SHARE": tiling.depth if whole_rows else math.gcd(matrices.block[1], tiling.depth),
        "FUNCTION": how.function,
        "ALPHA": how.alpha,
        "OFFSET": how.offset,
        "LIMIT": how.limit,
        "LIMIT_AFTER": how.limit_after,
        "PAIRS": tiling.pairs,
        "ROWS": tiling.rows if gating == "none" else min(tiling.rows, GATED_ROWS),
        "DEPTH": tiling.depth,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }
