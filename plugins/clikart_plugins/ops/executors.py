"""Runs a model's ops, each on the reference or the kernel of its kind."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from clikart_plugins.ops.attention.heads import SplitFirst
from clikart_plugins.ops.attention.kernel import KernelAttention
from clikart_plugins.ops.attention.params import AttentionParams, FusedAttention
from clikart_plugins.ops.attention.reference import ReferenceAttention, plain_attention
from clikart_plugins.ops.base import Executor, Op, states_of
from clikart_plugins.ops.experts.kernel import KernelExperts
from clikart_plugins.ops.experts.params import ExpertsParams
from clikart_plugins.ops.experts.reference import plain_experts
from clikart_plugins.ops.recurrent.kernel import KernelRecurrent
from clikart_plugins.ops.recurrent.params import LinearAttentionParams
from clikart_plugins.ops.recurrent.reference import ADVANCE, ReferenceRecurrent, plain_recurrent

if TYPE_CHECKING:
    import torch

    from clikart_plugins.indices import IndexAddresses, StepIndices
    from clikart_plugins.state import Pool

MakeExecutor = Callable[..., Executor]


class Implementation(NamedTuple):
    definition: Callable[..., Any]
    """`definition(op, *inputs)`: the output, or a tuple of them, for one whole sequence.
    An op that reads another's state gets that one's `stored` inputs after its own.
    An op that owns weights gets them as `weights=`, and `narrow=` to call on each inner value
    that its kernel holds in 16 bits."""
    reference: MakeExecutor
    kernel: MakeExecutor


def _cpu_attention(ops: Sequence[Any], pools: Sequence[Any], **settings: Any) -> Executor:
    from clikart_plugins.ops.attention.cpu import CpuAttention  # A GPU has no need to load Numba.

    in_place = all(map(CpuAttention.takes, pools))
    return (CpuAttention if in_place else ReferenceAttention)(ops, pools, **settings)


def _cpu_experts(*arguments: Any, **settings: Any) -> Executor:
    from clikart_plugins.ops.experts.cpu import CpuExperts

    return CpuExperts(*arguments, **settings)


def _cpu_linear_attention(ops: Sequence[Any], pools: Sequence[Any], **settings: Any) -> Executor:
    from clikart_plugins.ops.recurrent.cpu import CpuLinearAttention

    plain = pools[0].states.is_cpu and str(settings["dtype"]) == "torch.float32"
    return (CpuLinearAttention if plain else ReferenceRecurrent)(ops, pools, **settings)


IMPLEMENTATIONS: dict[type[Op], Implementation] = {
    AttentionParams: Implementation(plain_attention, _cpu_attention, KernelAttention),
    ExpertsParams: Implementation(plain_experts, _cpu_experts, KernelExperts),
    **dict.fromkeys(ADVANCE, Implementation(plain_recurrent, ReferenceRecurrent, KernelRecurrent)),
    LinearAttentionParams: Implementation(plain_recurrent, _cpu_linear_attention, KernelRecurrent),
}


def _kind_of(op: Op) -> type[Op]:
    """A variant of an op is a subclass, and shares its executor, so a step is planned once."""
    return next(kind for kind in type(op).__mro__ if kind in IMPLEMENTATIONS)


def run_uncached(op: Op, inputs: Sequence[torch.Tensor], **owned: Any) -> list[torch.Tensor]:
    results = IMPLEMENTATIONS[_kind_of(op)].definition(op, *inputs, **owned)
    return [part.contiguous() for part in (results if isinstance(results, tuple) else [results])]


class Executors:
    """A model's ops on one cache, by their index in the model."""

    def __init__(
        self,
        ops: Sequence[Op],
        pools: Sequence[Pool],
        *,
        kernels: bool,
        dtype: torch.dtype,
        max_tokens: int,
        replaced: Mapping[type[Op], MakeExecutor],
        weights: Mapping[int, Mapping[str, torch.Tensor]] | None = None,
    ) -> None:
        """`pools` are the cache's. `replaced` gives another executor for some kinds.
        `weights` are those that the ops own, by the op's index."""
        self.ops = ops
        states = zip(states_of(ops, "paged"), pools, strict=True)
        pool_of = {reader: pool for state, pool in states for reader in state.readers}
        self.by_kind: dict[type[Op], Executor] = {}
        self._places: dict[int, tuple[Any, int]] = {}
        for kind in dict.fromkeys(map(_kind_of, ops)):
            own = [index for index, op in enumerate(ops) if _kind_of(op) is kind]
            usual = IMPLEMENTATIONS[kind]
            make = replaced.get(kind) or (usual.kernel if kernels else usual.reference)
            if weights and own[0] in weights:
                make = partial(make, weights=[weights[index] for index in own])
            layers, kept = [ops[i] for i in own], list[Any](map(pool_of.get, own))
            executor = make(layers, kept, dtype=dtype, max_tokens=max_tokens)
            fused = any(isinstance(op, FusedAttention) for op in layers)
            if fused and not getattr(executor, "splits_heads", False):
                executor = SplitFirst(executor, layers, kept[0].keys.device)
            self.by_kind[kind] = executor
            self._places |= {index: (executor, layer) for layer, index in enumerate(own)}

    def plan(self, step: StepIndices) -> None:
        for executor in self.by_kind.values():
            executor.plan(step)

    def run(self, index: int, *tensors: torch.Tensor) -> None:
        """`tensors` are the op's inputs, then its outputs."""
        executor, layer = self._places[index]
        executor.run(layer, *tensors)

    def bind(self, index: int, *tensors: torch.Tensor) -> Callable[[], None]:
        """`run` as a call for any step with the same tokens, which an executor may prepare."""
        executor, layer = self._places[index]
        return getattr(executor, "bind", partial(partial, executor.run))(layer, *tensors)

    def enqueue(
        self, index: int, tokens: int, addresses: list[int], indices: IndexAddresses, stream: int
    ) -> None:
        """`run` on device addresses."""
        executor, layer = self._places[index]
        executor.enqueue(layer, tokens, *addresses, indices, stream)
