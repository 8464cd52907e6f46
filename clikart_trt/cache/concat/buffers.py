"""The two buffers that trade places as past and present.

Both are cut into lanes, each large enough for one whole sequence. A batch of b sequences owns b
neighbouring lanes on both sides: its past is one contiguous tensor on one side, and the graph
writes the present on the other. A batch that runs again as it is copies nothing.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import numpy as np
import torch

from clikart_plugins.errors import CacheFullError, ClikartError
from clikart_trt.bundle.signature import Input, Signature
from clikart_trt.cache.concat.batching import Batching

ALIGNMENT = 256
"""TensorRT's, in bytes."""
GONE = -1


@dataclass(eq=False)
class Batch:
    rows: list[int]
    """`GONE` for a sequence that was freed."""
    starts: list[int]
    """Each sequence's first column. Those before it are padding."""
    width: int
    """Columns written so far."""
    lane: int
    size: int
    """Lanes. More than `rows` where the batch size is fixed or padded."""
    side: int


class _Stack:
    """The KV inputs of one shape, in one allocation so that a sequence moves in one copy."""

    def __init__(
        self, inputs: list[Input], lanes: int, width: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.inputs = inputs
        self.axis = inputs[0].length_axis
        self.token_bytes = len(inputs) * prod(self._shape(1, 1)) * dtype.itemsize
        step = ALIGNMENT // dtype.itemsize
        self._lane = -(-prod(self._shape(1, width)) // step) * step
        self.memory = torch.empty(2, len(inputs), lanes * self._lane, dtype=dtype, device=device)

    def _shape(self, size: int, width: int) -> list[int]:
        dims = enumerate(self.inputs[0].dims)
        return [size if i == 0 else width if i == self.axis else int(dim) for i, dim in dims]

    def view(self, batch: Batch, side: int, width: int) -> torch.Tensor:
        """`[inputs, *the input's shape]`."""
        shape = self._shape(batch.size, width)
        words = self.memory[side].narrow(1, batch.lane * self._lane, prod(shape))
        return words.view(len(self.inputs), *shape)


class SwapBuffers:
    def __init__(
        self,
        signature: Signature,
        batching: Batching,
        max_sequences: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._batching = batching
        by_shape = defaultdict(list)
        for tensor in signature.having("key", "value"):
            by_shape[tensor.dims].append(tensor)
        self._lanes = lanes = max_sequences * (batching.fixed_batch or 1)
        try:
            self._stacks = [
                _Stack(inputs, lanes, batching.max_width, dtype, device)
                for inputs in by_shape.values()
            ]
        except RuntimeError as error:
            raise CacheFullError(
                f"{device} has no room for the concat layout's two buffers of {max_sequences} "
                f"sequences of {batching.max_width} tokens. Build with a smaller --batch or "
                "--past-len."
            ) from error
        self.token_bytes = 2 * sum(stack.token_bytes for stack in self._stacks)
        """One column of one lane, on both sides."""
        self.capacity_bytes = sum(stack.memory.nbytes for stack in self._stacks)
        self.batches: list[Batch] = []

    @property
    def used_bytes(self) -> int:
        """Padding included."""
        return self.token_bytes * sum(
            self._columns(batch.width) * (len(batch.rows) - batch.rows.count(GONE))
            for batch in self.batches
        )

    def forget(self, row: int) -> None:
        for batch in self.batches:
            batch.rows = [GONE if other == row else other for other in batch.rows]

    def tensors(self, batch: Batch, new: int) -> dict[str, torch.Tensor]:
        """The batch's KV inputs and outputs by name, for a run of `new` columns."""
        named = {}
        for stack in self._stacks:
            past = stack.view(batch, batch.side, self._columns(batch.width))
            present = stack.view(batch, 1 - batch.side, self._columns(batch.width + new))
            for tensor, before, after in zip(stack.inputs, past, present, strict=True):
                named[tensor.name], named[str(tensor.present)] = before, after
        return named

    def held(self, row: int, length: int) -> dict[str, torch.Tensor]:
        """Views of a row's tokens by input name, with no batch axis and the tokens next to last."""
        batch = next(batch for batch in self.batches if row in batch.rows)
        line = batch.rows.index(row)
        return {
            tensor.name: view.movedim(stack.axis - 1, -2)
            for stack in self._stacks
            for tensor, view in zip(
                stack.inputs, self._tokens(stack, batch, line, length), strict=True
            )
        }

    def _tokens(self, stack: _Stack, batch: Batch, line: int, length: int) -> torch.Tensor:
        whole = stack.view(batch, batch.side, self._columns(batch.width))
        return whole[:, line].narrow(stack.axis, batch.starts[line], length)

    def swap(self, batch: Batch, new: int) -> None:
        """The run succeeded, so its present is the next past."""
        batch.side, batch.width = 1 - batch.side, batch.width + new

    def set_width(self, batch: Batch, width: int) -> None:
        """Adds or drops columns of padding on the left, with one copy for each stack."""
        if width == batch.width:
            return
        kept = min(width, batch.width)
        for stack in self._stacks:
            source = stack.view(batch, batch.side, batch.width).movedim(stack.axis + 1, 0)
            target = stack.view(batch, 1 - batch.side, width).movedim(stack.axis + 1, 0)
            target[: width - kept].zero_()
            target[width - kept :].copy_(source[batch.width - kept :])
        batch.starts = [start + width - batch.width for start in batch.starts]
        batch.side, batch.width = 1 - batch.side, width

    def arrange(
        self, wanted: list[list[int]], lengths: np.ndarray, padded: list[int] | None = None
    ) -> list[Batch]:
        """A batch for each list of rows, whose `lengths` tokens all end in its last column.

        That of the rows `padded` is filled up to a bucket, if enough lanes are idle.
        """
        named = {row for rows in wanted for row in rows}
        held = named.union(*(batch.rows for batch in self.batches)) - {GONE}

        def size_of(rows: list[int]) -> int:
            size = self._batching.padded_size(len(rows))
            fits = rows == padded and size - len(rows) <= self._lanes - len(held)
            return size if fits or self._batching.fixed_batch else len(rows)

        def stays(batch: Batch) -> bool:
            if batch.size != size_of(batch.rows):
                return False
            if batch.rows in wanted:
                return bool((lengths[batch.rows] + batch.starts == batch.width).all())
            return GONE not in batch.rows and named.isdisjoint(batch.rows)

        count = next((i for i, b in enumerate(self.batches) if not stays(b)), len(self.batches))
        kept, moving = self.batches[:count], self.batches[count:]
        placed = [batch.rows for batch in kept]
        idle = [[row for row in b.rows if row != GONE and row not in named] for b in moving]
        # The largest first: it is the likeliest to run again, and leading batches stay in place.
        others = sorted([r for r in wanted + idle if r and r not in placed], key=len, reverse=True)
        if others or moving:
            lane = kept[-1].lane + kept[-1].size if kept else 0
            self.batches = kept + self._rebuild(moving, others, lengths, lane, size_of)
        by_rows = {tuple(batch.rows): batch for batch in self.batches}
        return [by_rows[tuple(rows)] for rows in wanted]

    def _rebuild(
        self,
        old: list[Batch],
        wanted: list[list[int]],
        lengths: np.ndarray,
        lane: int,
        size_of: Callable[[list[int]], int],
    ) -> list[Batch]:
        """Brings the `old` batches to one side, and builds the new ones from them on the other."""
        side = max(old, key=lambda batch: batch.size * batch.width).side if old else 0
        sources = {}
        for batch in old:
            if batch.side != side:
                for stack in self._stacks:
                    columns = self._columns(batch.width)
                    stack.view(batch, side, columns).copy_(stack.view(batch, batch.side, columns))
                batch.side = side
            sources.update({row: (batch, i) for i, row in enumerate(batch.rows)})

        built = []
        for rows in wanted:
            width, size = int(lengths[rows].max()), size_of(rows)
            batch = Batch(list(rows), (width - lengths[rows]).tolist(), width, lane, size, 1 - side)
            for stack in self._stacks:
                # Padding is masked, but 0 x NaN is NaN.
                stack.view(batch, batch.side, self._columns(width)).zero_()
                for line, row in enumerate(rows):
                    if row in sources:
                        source = self._tokens(stack, *sources[row], int(lengths[row]))
                        self._tokens(stack, batch, line, int(lengths[row])).copy_(source)
            built.append(batch)
            lane += size
        return built

    def check(self, lengths: np.ndarray) -> None:
        """Raises unless each sequence's tokens lie in exactly one batch."""
        holders = np.zeros_like(lengths)
        for batch in self.batches:
            for row, start in zip(batch.rows, batch.starts, strict=True):
                if row != GONE and start + lengths[row] <= batch.width:
                    holders[row] += 1
        if wrong := np.count_nonzero((holders != 1) & (lengths > 0)):
            raise ClikartError(
                f"The KV cache's books are wrong: {wrong} sequences are lost or held twice."
            )

    def _columns(self, width: int) -> int:
        return self._batching.static_width or width
