"""What an op's matcher hands to the rewrite."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from clikart_plugins.ops import AnyOp


class Match(NamedTuple):
    """A part of the graph that has been proved equal to an op."""

    op: AnyOp
    inputs: Sequence[ir.Value]
    """New values, in the order and the shapes that the op takes."""
    replaces: ir.Value
    result: Callable[..., ir.Value]
    """Makes, from the op's outputs, the value that stands for `replaces`."""
