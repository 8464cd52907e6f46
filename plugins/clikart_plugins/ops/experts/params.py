"""What one layer's experts compute, and how their weights are stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from clikart_plugins.ops.base import Op, T, Weight

Element = Literal["float", "int4", "int8", "fp8", "fp4"]
Function = Literal["identity", "relu", "relu2", "gelu", "gelu_tanh", "swish"]
Gating = Literal["none", "halves", "pairs", "apart"]


@dataclass(frozen=True, kw_only=True)
class Matrices:
    """One matrix `[rows, columns]` for each expert. A quantized one stands for

        (codes[n, k] - zeros[b]) * scales[b] * factor,  where b = (n // block[0], k // block[1]).

    Codes are two's complement, E4M3 or E2M1, as uint8. 4-bit ones go two to a byte, the first low.
    """

    rows: int
    columns: int
    element: Element = "float"
    block: tuple[int, int] = (1, 1)
    scales: Literal["float32", "float16", "bfloat16", "e4m3", "e8m0"] = "float32"
    """The 8-bit types are stored as uint8."""
    zeros: bool = False
    bias: bool = False

    @property
    def codes_per_byte(self) -> int:
        return 2 if self.element in ("int4", "fp4") else 1

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.rows // self.block[0]), -(-self.columns // self.block[1])

    def weights(self, experts: int) -> dict[str, Weight]:
        found = {"bias": Weight((experts, self.rows), "float32")} if self.bias else {}
        if self.element == "float":
            return found | {"values": Weight((experts, self.rows, self.columns))}
        grid, row_bytes = (experts, *self.grid), -(-self.columns // self.codes_per_byte)
        if self.zeros:
            found["zeros"] = Weight(grid, "float16")
        return found | {
            "values": Weight((experts, self.rows, row_bytes), "uint8"),
            "scales": Weight(grid, self.scales if "float" in self.scales else "uint8"),
            "factors": Weight((experts,), "float32"),
        }


@dataclass(frozen=True, kw_only=True)
class Activation:
    """`function(x)`, or with a gate `function(gate) * (up + offset)`.

    `swish` is `x * sigmoid(alpha * x)`. `limit` bounds the size of `up`, and caps the gate before
    the function or, if `limit_after`, after it.
    """

    function: Function = "identity"
    alpha: float = 1.0
    limit: float | None = None
    limit_after: bool = False
    offset: float = 0.0


@dataclass(frozen=True, kw_only=True)
class ExpertsParams(Op):
    """A grouped product. For token t and its choice s, of the expert e = choices[t, s]:

        out[t, s] = up[e] @ x[t]                          without `down`: ONNX's GroupedMatMul
        out[t, s] = down[e] @ activation(up[e] @ x[t])    with it

    The router, the sum over the choices and any shared expert are no part of the op: the graph
    computes them. A choice that names no expert gives zeros.
    """

    kind: Literal["experts"] = "experts"
    experts: int
    top_k: int
    up: Matrices
    down: Matrices | None = None
    gating: Gating = "none"
    """Where the gate's rows are: the first half of `up`, its even rows, or matrices like `up`."""
    activation: Activation = Activation()
    input_per_choice: bool = False

    op_type: ClassVar = "Experts"
    inputs: ClassVar = ("x", "choices")
    """x is `[T, top_k, columns]` if `input_per_choice`, or else `[T, columns]`. choices is
    `[T, top_k]`."""
    integers: ClassVar = ("choices",)
    outputs: ClassVar = ("out",)
    """`[T, top_k, width]`."""
    attributes: ClassVar = dict.fromkeys(("experts", "top_k", "width"), "int32")

    @classmethod
    def output_shapes(
        cls, shapes: Sequence[Sequence[T]], size: Callable[[str], T]
    ) -> list[Sequence[T]]:
        return [(shapes[1][0], size("top_k"), size("width"))]

    @property
    def width(self) -> int:
        return (self.down or self.up).rows

    @property
    def matrices(self) -> dict[str, Matrices]:
        found = {"gate": self.up if self.gating == "apart" else None, "up": self.up}
        return {name: each for name, each in (found | {"down": self.down}).items() if each}

    @property
    def weights(self) -> dict[str, Weight]:
        return {
            f"{name}.{part}": weight
            for name, matrices in self.matrices.items()
            for part, weight in matrices.weights(self.experts).items()
        }

    @property
    def decode_launches(self) -> int:
        """Of a small batch. A larger one has the sort too."""
        return 2 if self.down else 1
