"""Runs one whole sequence through a packed graph, a piece at a time, with no cache."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch

from clikart_builder.decoder.oracle import Answer, EncoderInputs
from clikart_builder.graph.edit import name_of, tidy
from clikart_builder.graph.evaluate import Evaluator
from clikart_builder.layouts.packed.pack import Packed
from clikart_builder.layouts.packed.pieces import Piece, cut
from clikart_plugins.ops.executors import run_uncached
from clikart_trt.backends.program import ProgramLoop, Stage, Tensors
from clikart_trt.bundle.program import LOGITS, PACKED_INPUTS, OpCall

Arrays = dict[ir.Value, np.ndarray]


class PackedRun:
    def __init__(self, packed: Packed) -> None:
        self.model, self.ops = tidy(packed.model), packed.ops

    def run(self, tokens: Sequence[int], encoder: EncoderInputs | None = None) -> Answer:
        stages: list[Stage] = []
        for index, piece in enumerate(cut(self.model)):
            stages.append(_Dense(self, piece))
            stages += [_Op(self, OpCall.of(index, op)) for op in self.ops[index : index + 1]]
        stored = [op.tensor_names(i, op.stored) for i, op in enumerate(self.ops) if op.stored]
        counting = torch.arange(len(tokens), dtype=torch.int32)
        feeds = (torch.tensor(tokens, dtype=torch.int32), counting, counting)
        tensors = dict(zip(PACKED_INPUTS, feeds, strict=True))
        ProgramLoop(stages, [LOGITS, *(name for pair in stored for name in pair)]).run(tensors)
        sizes = [getattr(op, "unpadded", None) or (None, None) for op in self.ops if op.stored]
        keys, values = (
            [
                tensors[pair[part]].numpy().swapaxes(0, 1)[..., : size[part]]
                for pair, size in zip(stored, sizes, strict=True)
            ]
            for part in (0, 1)
        )
        return Answer(tensors[LOGITS].numpy(), keys, values)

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


class _Op:
    def __init__(self, owner: PackedRun, call: OpCall) -> None:
        self._op, self.inputs, self.outputs = owner.ops[call.index], call.inputs, call.outputs

    def run(self, tensors: Tensors) -> None:
        results = run_uncached(self._op, [tensors[name] for name in self.inputs])
        tensors.update(zip(self.outputs, results, strict=True))
