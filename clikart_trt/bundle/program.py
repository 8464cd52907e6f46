"""What a backend runs: declared inputs and outputs, then dense graphs and ops in order.

A packed program, of the paged and continuous layouts, has these tensors:

    input_ids     [tokens] int32, if the model takes ids
    embeddings    [tokens, hidden] float32, if it takes those. Beside ids, read where one is -1.
    position_ids  [tokens] int32
    logit_rows    [rows] int32: the tokens whose outputs are wanted
    logits        [rows, vocab] float32, if it has a vocabulary
    output.NAME   [rows, ...] float32, for each further output

A graph reads the program's inputs and the outputs of earlier stages, by name. Every dimension is a
number, "tokens" or "rows". Only the graphs after the last op with a state read `logit_rows`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from clikart_plugins.ops.base import Op
from clikart_trt.bundle.signature import Signature

INPUT_IDS = "input_ids"
EMBEDDINGS = "embeddings"
POSITION_IDS = "position_ids"
LOGIT_ROWS = "logit_rows"
SHARED_WEIGHTS = "shared.data"
"""Beside the CPU graph's pieces, the weights that several of them read."""
LOGITS = "logits"

TOKENS = "tokens"
ROWS = "rows"


@dataclass(frozen=True)
class Declared:
    """An input or output of a packed program. Its first dimension counts tokens or rows."""

    name: str
    dtype: str
    dims: tuple[int | str, ...]


@dataclass(frozen=True)
class Interface:
    """What a step binds to a packed program. Buffers, buckets and profiles follow from it."""

    inputs: tuple[Declared, ...]
    """The first carries the tokens."""
    outputs: tuple[Declared, ...]
    """In the order of `Signature.outputs`."""

    @classmethod
    def of(cls, signature: Signature) -> "Interface":
        size = signature.embedding_size
        inputs = [Declared(INPUT_IDS, "int32", (TOKENS,))] if signature.id_count else []
        inputs += [Declared(EMBEDDINGS, "float32", (TOKENS, size))] if size else []
        inputs += [Declared(POSITION_IDS, "int32", (TOKENS,))]
        inputs += [Declared(LOGIT_ROWS, "int32", (ROWS,))]
        names = {signature.logits: LOGITS}
        outputs = [
            Declared(names.get(out.name, f"output.{out.name}"), "float32", (ROWS, *out.shape))
            for out in signature.outputs
        ]
        return cls(tuple(inputs), tuple(outputs))

    @property
    def names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return tuple(t.name for t in self.inputs), tuple(t.name for t in self.outputs)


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
    def in_pieces(cls, files: Sequence[str], ops: Sequence[Op], interface: Interface) -> "Program":
        """The packed program with one graph before each op, and one after the last."""
        calls = [OpCall.of(index, op) for index, op in enumerate(ops)]
        stages = [stage for pair in zip(files[:-1], calls, strict=True) for stage in pair]
        return cls(*interface.names, (*stages, files[-1]))

    @property
    def files(self) -> tuple[str, ...]:
        return tuple(stage for stage in self.stages if isinstance(stage, str))
