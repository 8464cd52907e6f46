"""What an op says of itself, and what runs it.

The plugin, the piece cutter, precision and calibration know no more of an op than this. Every op
takes packed tokens, and keeps these rules:

- Padding tokens change no state, and get zeros.
- Nothing that changes between steps is a launch argument, and nothing waits for the host.
- Running a step twice gives the same result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

from clikart_plugins.state import CacheLayout, Spec, State

if TYPE_CHECKING:
    from clikart_plugins.indices import StepIndices

DOMAIN = "clikart"
"""Of the ONNX nodes. A node's attribute `layer` is its index among the model's ops."""

T = TypeVar("T")

_ITEM_BYTES = {None: 2, "uint8": 1, "float16": 2, "bfloat16": 2, "float32": 4}


class Weight(NamedTuple):
    """A tensor that an op owns. It is in no graph or plan."""

    shape: tuple[int, ...]
    dtype: str | None = None
    """None for floats that a bundle stores as the source did, and a GPU in the op's type."""


@dataclass(frozen=True, kw_only=True)
class Op:
    """The parameters of one node. Each kind of op is a subclass."""

    kind: str
    """Names the op in a manifest, and its tensors in a graph."""

    op_type: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]]
    """Activations in the op's 16-bit type, each with the tokens on its first axis."""
    integers: ClassVar[tuple[str, ...]] = ()
    """The inputs that are int32 instead. Never the first."""
    wide: ClassVar[tuple[str, ...]] = ()
    """Likewise, those that are float32."""
    outputs: ClassVar[tuple[str, ...]]
    stored: ClassVar[tuple[str, ...]] = ()
    """The inputs, or the values made from them, that become its state's keys and values."""
    attributes: ClassVar[dict[str, str]]
    """The fields that a plan stores, each as "int32" or "float32"."""

    @classmethod
    def output_shapes(
        cls, shapes: Sequence[Sequence[T]], size: Callable[[str], T]
    ) -> list[Sequence[T]]:
        """Sizes may be numbers or TensorRT's expressions, and `size` gives an int32 attribute as
        one. By default, the first input's shape."""
        return [shapes[0]] * len(cls.outputs)

    @classmethod
    def output_types(cls, types: Sequence[T]) -> list[T]:
        """Types may be any library's. By default, the first input's."""
        return [types[0]] * len(cls.outputs)

    @classmethod
    def grows(cls, size: Callable[[str], Any]) -> bool:
        """Whether its values may grow with the sequence, past any range measured on short ones."""
        return False

    @property
    def decode_launches(self) -> int:
        """The kernels that it launches in a decode step."""
        return 1

    @property
    def weights(self) -> dict[str, Weight]:
        return {}

    @property
    def weight_bytes(self) -> int:
        """The GPU memory of its `weights`."""
        return sum(math.prod(shape) * _ITEM_BYTES[dtype] for shape, dtype in self.weights.values())

    def state(self, layout: CacheLayout) -> Spec | int | None:
        """What it keeps for a sequence, or the index of the earlier op whose state it reads."""
        return None

    def check_supported(self, *, fp8: bool = False) -> None:
        """Raises unless the kernel can run it, on an FP8 cache if `fp8`."""

    def tensor_names(self, index: int, parts: Sequence[str]) -> tuple[str, ...]:
        """What a graph calls these inputs or outputs of the model's op number `index`."""
        return tuple(f"{self.kind}.{index}.{part}" for part in parts)


def states_of(ops: Sequence[Op], layout: CacheLayout) -> list[State]:
    """The layers of a model's cache, in order. Those of cross-attention come last."""
    states: dict[int, State] = {}
    for index, op in enumerate(ops):
        kept = op.state(layout)
        if isinstance(kept, Spec):
            states[index] = State(kept, index, (index,))
        elif kept is not None:
            states[kept] = replace(states[kept], readers=(*states[kept].readers, index))
    return sorted(states.values(), key=lambda state: bool(state.spec.encoder_len))


def first_on_rows(ops: Sequence[Op]) -> int:
    """No token sees another after the last op with a state. So the ops from this index on take
    only the tokens whose logits are wanted."""
    return max((i + 1 for i, op in enumerate(ops) if op.state("paged") is not None), default=0)


class Executor(Protocol):
    """Runs all of a model's ops of one kind: plan once per step, run once per op.

    It is made as `Class(ops, pools, dtype=, max_tokens=)`, with each op's `LayerPool` or None.
    Ops that own weights also get `weights=`, with each op's tensors by name.
    A kernel also has `enqueue(layer, tokens, *addresses, indices, stream)`, for the plugin.
    """

    @property
    def run(self) -> Callable[..., Any]:
        """`run(layer, *inputs, *outputs)` fills the outputs. All are contiguous, and `layer`
        counts the ops of this kind."""

    def plan(self, step: StepIndices) -> None:
        """Prepares `step` for every row group. Call it outside any CUDA graph capture."""
