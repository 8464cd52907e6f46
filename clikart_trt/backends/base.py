"""What the runtime asks of a backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    import torch

    from clikart_plugins.indices import StepIndices
    from clikart_plugins.sampling.kernel import KernelSampling


class PackedBatch(NamedTuple):
    """One step's checked input: T tokens of B sequences, packed end to end."""

    input_ids: torch.Tensor
    """`[T]` int32, on the host, or on the device when the last step sampled them there."""
    positions: np.ndarray
    """`[T]` int32."""
    logit_rows: np.ndarray
    """`[N]` int32 indices into the tokens, N >= 1."""
    indices: StepIndices
    embeddings: torch.Tensor | None = None
    """`[T, hidden]` float32, on the host or the device, if any token comes as one."""
    entries: tuple[np.ndarray, np.ndarray] | None = None
    """Only for a backend that has a `sampler`: each token's entry, whose history then replaces
    `input_ids`, and that of each leading row that is to be sampled. N is at most `max_rows`."""


class Backend(ABC):
    """Runs a model's program over its cache."""

    has_buckets = False
    """Whether `warm_up` has anything to do."""
    sampler: KernelSampling | None = None
    """The kernels that run inside its steps."""

    def offer(self, sampler: KernelSampling) -> None:  # noqa: B027
        """A backend that can run these inside its steps makes them its `sampler`."""

    @abstractmethod
    def forward(self, batch: PackedBatch) -> list[torch.Tensor]:
        """Plans and runs the step, on the current stream.

        Returns the model's outputs, the logits first: each `[N, ...]` float32 on the cache's
        device, and valid until the next call.
        """

    def warm_up(self, batch: PackedBatch, *, largest_only: bool = False) -> None:  # noqa: B027
        """Runs a small step at each size to which steps of its kind, decode or not, are padded."""
