"""What a backend runs: declared inputs and outputs, then dense graphs and ops in order.

A packed program, of the paged and continuous layouts, has these tensors:

    input_ids     [tokens] int32        position_ids  [tokens] int32
    logit_rows    [rows] int32: the tokens whose logits are wanted
    logits        [rows, vocab] float32

A graph reads the program's inputs and the outputs of earlier stages, by name. Every dimension is a
number, "tokens" or "rows". Only the last graph reads `logit_rows`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from clikart_plugins.ops.base import Op

INPUT_IDS = "input_ids"
POSITION_IDS = "position_ids"
LOGIT_ROWS = "logit_rows"
LOGITS = "logits"

TOKENS = "tokens"
ROWS = "rows"

PACKED_INPUTS = {INPUT_IDS: (TOKENS,), POSITION_IDS: (TOKENS,), LOGIT_ROWS: (ROWS,)}


@dataclass(frozen=True)
class OpCall:
    index: int
    """Into the manifest's ops."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @classmethod
    def of(cls, index: int, op: Op) -> "OpCall":
        return cls(index, op.tensor_names(index, op.inputs), op.tensor_names(index, op.outputs))


@dataclass(frozen=True)
class Program:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    stages: tuple[str | OpCall, ...]
    """A string is a graph's path inside the bundle. A lone graph holds its ops as plugins."""

    @classmethod
    def in_pieces(cls, files: Sequence[str], ops: Sequence[Op]) -> "Program":
        """The packed program with one graph before each op, and one after the last."""
        calls = [OpCall.of(index, op) for index, op in enumerate(ops)]
        stages = [stage for pair in zip(files[:-1], calls, strict=True) for stage in pair]
        return cls(tuple(PACKED_INPUTS), (LOGITS,), (*stages, files[-1]))

    @property
    def files(self) -> tuple[str, ...]:
        return tuple(stage for stage in self.stages if isinstance(stage, str))
