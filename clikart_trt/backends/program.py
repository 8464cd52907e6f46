"""The one loop that runs a program, for every backend and for calibration."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Protocol

import torch

from clikart_plugins.errors import ClikartError
from clikart_trt.bundle.program import LOGIT_ROWS

if TYPE_CHECKING:
    from clikart_plugins.ops.executors import Executors
    from clikart_trt.bundle.program import OpCall, Program

Tensors = MutableMapping[str, torch.Tensor]
Allocate = Callable[[str, Sequence[int], torch.dtype], torch.Tensor]
"""Gives the tensor for a stage's output, by its name, shape and type."""


class Stage(Protocol):
    """A dense graph or an op."""

    @property
    def inputs(self) -> Sequence[str]: ...

    @property
    def outputs(self) -> Sequence[str]: ...

    def run(self, tensors: Tensors) -> None:
        """Fills those of its outputs that `tensors` has, and adds the others."""


class OpStage:
    def __init__(self, call: OpCall, executors: Executors, allocate: Allocate) -> None:
        self.inputs, self.outputs = call.inputs, call.outputs
        self._index, self._executors, self._allocate = call.index, executors, allocate

    def run(self, tensors: Tensors) -> None:
        op, inputs = self._executors.ops[self._index], [tensors[name] for name in self.inputs]
        shapes = op.output_shapes([tensor.shape for tensor in inputs], partial(getattr, op))
        types = op.output_types([tensor.dtype for tensor in inputs])
        outputs = list(map(self._allocate, self.outputs, shapes, types))
        self._executors.run(self._index, *inputs, *outputs)
        tensors.update(zip(self.outputs, outputs, strict=True))

    def bind(self, tensors: Tensors) -> Callable[[], None]:
        """A call that runs it on these very tensors, in this step and later ones of its size."""
        return self._executors.bind(self._index, *(tensors[n] for n in self.inputs + self.outputs))


def load_stages(
    program: Program, graph: Callable[[str], Stage], executors: Executors, allocate: Allocate
) -> list[Stage]:
    """`graph` gives the stage that runs a file."""
    stages, made = [], set(program.inputs)
    for entry in program.stages:
        stage = graph(entry) if isinstance(entry, str) else OpStage(entry, executors, allocate)
        if missing := [name for name in stage.inputs if name not in made]:
            raise ClikartError(
                f"The bundle's graphs are not in the order of its program: nothing makes "
                f"{missing[0]} before it is read. Build the bundle again."
            )
        made.update(stage.outputs)
        stages.append(stage)
    return stages


def head_of(stages: Sequence[Stage]) -> Sequence[Stage]:
    """The last stages, which work on the wanted rows, and may run again for further rows."""
    return stages[next((i for i, s in enumerate(stages) if LOGIT_ROWS in s.inputs), -1) :]


def last_uses(stages: Sequence[Stage]) -> list[list[str]]:
    """For each stage, the names of the tensors that no later stage, or further turn, reads."""
    last = {name: i for i, stage in enumerate(stages) for name in (*stage.inputs, *stage.outputs)}
    head = head_of(stages)
    made = {name for stage in head for name in stage.outputs}
    last |= {n: len(stages) - 1 for stage in head for n in stage.inputs if n not in made}
    spent: list[list[str]] = [[] for _ in stages]
    for name, index in last.items():
        spent[index].append(name)
    return spent


class ProgramLoop:
    def __init__(self, stages: Sequence[Stage], outputs: Sequence[str]) -> None:
        self.stages = stages
        self._spent = [[name for name in own if name not in outputs] for own in last_uses(stages)]
        self._spent[-1] = []  # so that the head can run again, for further rows

    def run(self, tensors: Tensors, *, head_only: bool = False) -> None:
        """Adds the outputs to `tensors`, and drops any other tensor after its last reader."""
        first = -len(head_of(self.stages)) if head_only else 0
        for stage, spent in zip(self.stages[first:], self._spent[first:], strict=True):
            stage.run(tensors)
            for name in spent:
                del tensors[name]
