"""Runs whole sequences through a packed graph, a piece at a time, with no cache."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch

from clikart_builder.graph.edit import name_of, tidy
from clikart_builder.graph.evaluate import Evaluator
from clikart_builder.layouts.packed.cross_keys import KeysAndValues, cross_keys
from clikart_builder.layouts.packed.pack import Packed
from clikart_builder.layouts.packed.pieces import Piece, cut
from clikart_plugins.ops.attention.heads import HeadSplitter
from clikart_plugins.ops.attention.params import AttentionParams, FusedAttention
from clikart_plugins.ops.attention.planning.balance import ragged
from clikart_plugins.ops.base import Op, states_of
from clikart_plugins.ops.executors import run_uncached
from clikart_plugins.state import LayerSpec
from clikart_trt.backends.program import ProgramLoop, Stage, Tensors
from clikart_trt.bundle.program import EMBEDDINGS, INPUT_IDS, LOGIT_ROWS, POSITION_IDS, OpCall
from clikart_trt.cache.snapshot import LayerSnapshot
from clikart_trt.check.answers import Answer, Rows, Sequences, encoder_of
from clikart_trt.check.stand_ins import stand_ins

Arrays = dict[ir.Value, np.ndarray]


class PackedRun:
    def __init__(self, packed: Packed) -> None:
        self.model, self.ops, self.weights = tidy(packed.model), packed.ops, packed.weights
        self.cross = cross_keys(packed)

    def run(self, sequences: Sequences, rows: Rows = None) -> list[Answer]:
        """All in one pass, so that each weight is read once."""
        lengths, stages = list(map(len, sequences)), list[Stage]()
        for index, piece in enumerate(cut(self.model)):
            stages.append(_Dense(self, piece))
            if index < len(self.ops):
                op = self.ops[index]
                stages += [_Split(self, index, op)] if isinstance(op, FusedAttention) else []
                stages.append(_Op(self, index, sequences))
        tensors, outputs = self._feeds(sequences), list(map(name_of, self.model.graph.outputs))
        counts = list(map(len, rows or sequences))
        if rows:
            starts = np.cumsum([0, *lengths])
            picked = [start + at for start, own in zip(starts, rows, strict=False) for at in own]
            tensors[LOGIT_ROWS] = tensors[LOGIT_ROWS][picked]
        specs = {
            s.writer: s.spec
            for s in states_of(self.ops, "paged")
            if isinstance(s.spec, LayerSpec) and not s.spec.encoder_len
        }
        stored = [self.ops[i].tensor_names(i, self.ops[i].stored) for i in specs]
        ProgramLoop(stages, [*outputs, *(name for pair in stored for name in pair)]).run(tensors)
        given = zip(*(tensors[name].split(counts) for name in outputs), strict=True)
        answers = [Answer.of([part.numpy() for part in own], [], []) for own in given]
        for spec, pair in zip(specs.values(), stored, strict=True):
            held = torch.stack([tensors[name] for name in pair]).swapaxes(1, 2)
            layer = LayerSnapshot(0, held, unpadded=spec.unpadded, latent=spec.latent)
            apart = (part.split(lengths, 1) for part in layer.read())
            for answer, keys, values in zip(answers, *apart, strict=True):
                answer.keys.append(keys.numpy())
                answer.values.append(values.numpy())
        return answers

    def _feeds(self, sequences: Sequences) -> Tensors:
        numbers, positions = np.concatenate(sequences), ragged(np.array([*map(len, sequences)]))[1]
        feeds = {INPUT_IDS: numbers, POSITION_IDS: positions, LOGIT_ROWS: np.arange(len(numbers))}
        tensors = {name: torch.from_numpy(array).int() for name, array in feeds.items()}
        for value in self.model.graph.inputs:
            if value.name == EMBEDDINGS and value.shape is not None:
                tensors[EMBEDDINGS] = torch.from_numpy(stand_ins(numbers, int(str(value.shape[1]))))
        return tensors

    def run_op(
        self, op: Op, inputs: list[torch.Tensor], lengths: list[int], **owned: Any
    ) -> list[torch.Tensor]:
        if op.state("paged") is None:
            return run_uncached(op, inputs, **owned)
        apart = zip(*(tensor.split(lengths) for tensor in inputs), strict=True)
        results = zip(*(run_uncached(op, own, **owned) for own in apart), strict=True)
        return [torch.cat(parts) for parts in results]

    def narrow(self, name: str, value: torch.Tensor) -> torch.Tensor:
        """Sees what a GPU holds in 16 bits, in and after the op whose output is `name`."""
        return value

    def run_cross(
        self, op: Op, queries: Sequence[torch.Tensor], keys: list[KeysAndValues]
    ) -> torch.Tensor:
        """Both lists have an item for each sequence."""
        return torch.cat(
            [run_uncached(op, [q, *own])[0] for q, own in zip(queries, keys, strict=True)]
        )

    def run_piece(self, piece: Piece, arrays: Arrays) -> Arrays:
        return Evaluator(piece.inputs, piece.outputs, self.model.opset_imports)(arrays)


class _Dense(NamedTuple):
    owner: PackedRun
    piece: Piece

    @property
    def inputs(self) -> list[str]:
        return list(map(name_of, self.piece.inputs))

    @property
    def outputs(self) -> list[str]:
        return list(map(name_of, self.piece.outputs))

    def run(self, tensors: Tensors) -> None:
        arrays = {value: tensors[name_of(value)].numpy() for value in self.piece.inputs}
        for value, array in self.owner.run_piece(self.piece, arrays).items():
            tensors[name_of(value)] = torch.from_numpy(array)


class _Split:
    """Makes a fused attention's q, k and v, which later layers and the answers read too."""

    def __init__(self, owner: PackedRun, index: int, op: FusedAttention) -> None:
        self._owner, self._split = owner, HeadSplitter(op)
        self.inputs = op.tensor_names(index, op.inputs)
        self.outputs = op.tensor_names(index, AttentionParams.inputs)

    def run(self, tensors: Tensors) -> None:
        parts = self._split(*(tensors[name] for name in self.inputs))
        tensors.update(zip(self.outputs, map(self._owner.narrow, self.outputs, parts), strict=True))


class _Op:
    def __init__(self, owner: PackedRun, index: int, sequences: Sequences) -> None:
        self._owner, self._op, self._lengths = owner, owner.ops[index], list(map(len, sequences))
        samples = owner.cross.get(index)
        self._cross = samples and [encoder_of(tokens, samples) for tokens in sequences]
        call, self._read = OpCall.of(index, self._op), owner.weights.get(index)
        self.inputs, self.outputs = call.inputs, call.outputs
        if isinstance(self._op, FusedAttention):
            self.inputs = self._op.tensor_names(index, AttentionParams.inputs)
        if isinstance(source := self._op.state("paged"), int):
            self.inputs += owner.ops[source].tensor_names(source, owner.ops[source].stored)

    def run(self, tensors: Tensors) -> None:
        inputs = [tensors[name] for name in self.inputs]
        narrow = partial(self._owner.narrow, self.outputs[0])
        owned = {"weights": self._read(), "narrow": narrow} if self._read else {}
        if self._cross:
            results = [self._owner.run_cross(self._op, inputs[0].split(self._lengths), self._cross)]
        else:
            results = self._owner.run_op(self._op, inputs, self._lengths, **owned)
        if isinstance(self._op, FusedAttention):
            results = [results[0].flatten(1)]
        tensors.update(zip(self.outputs, map(narrow, results), strict=True))
