"""What an op's matcher hands to the rewrite."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir
import torch

from clikart_plugins.ops import AnyOp

ReadWeights = Callable[[], dict[str, torch.Tensor]]
"""Gives the tensors of `Op.weights` anew each time, so that they hold no memory."""


class Match(NamedTuple):
    """A part of the graph that has been proved equal to an op."""

    op: AnyOp
    inputs: Sequence[ir.Value]
    """New values, in the order and the shapes that the op takes."""
    replaces: ir.Value
    result: Callable[..., ir.Value]
    """Makes, from the op's outputs, the value that stands for `replaces`."""
    weights: ReadWeights | None = None
    source: ir.Value | None = None
    """For an op that reads another's state: what that one replaces. It sets the op's `source`."""
