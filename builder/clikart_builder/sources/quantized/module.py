"""What the readers of all formats share."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype

from clikart_builder.graph.edit import constant
from clikart_builder.graph.edit import replace as replace_value
from clikart_builder.graph.quantized import Dequantized, Element, Quantized, unpack
from clikart_builder.sources.weights import Weight, Weights

Settings = dict[str, Any]
_E8M0 = ir.DataType.FLOAT8E8M0


class Unsupported(Exception):
    """Names a scheme that is not read. It completes "The checkpoint has ..."."""


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantizedWeight(Weight):
    quantized: Quantized
    transposed: bool
    """The model's parameter is `[..., K, N]`."""

    @staticmethod
    def of(quantized: Quantized, sources: tuple[str, ...], transposed: bool) -> "QuantizedWeight":
        tensor = Dequantized(quantized, transposed=transposed)
        return QuantizedWeight(
            tuple(tensor.shape.numpy()),
            torch.float32,
            lambda: torch.from_numpy(tensor.numpy()),
            sources,
            quantized=quantized,
            transposed=transposed,
        )

    def tensor(self) -> ir.TensorProtocol:
        return Dequantized(self.quantized, transposed=self.transposed)

    def bind(self, placeholder: ir.Value, transposed: bool) -> None:
        value = constant(Dequantized(self.quantized, transposed=transposed != self.transposed))
        value.name = placeholder.name
        replace_value(placeholder, value)


class Module:
    """The checkpoint's tensors whose names start with `prefix`. It notes which were used."""

    def __init__(self, stored: Weights, prefix: str) -> None:
        self.stored, self.prefix = stored, prefix
        self.transposed = False
        """The model's parameter is `[..., K, N]`."""
        self.used: dict[str, None] = {}

    @property
    def name(self) -> str:
        return self.prefix.rstrip("._")

    def get(self, part: str) -> Weight | None:
        if (weight := self.stored.get(self.prefix + part)) is not None:
            self.used[self.prefix + part] = None
        return weight

    def __getitem__(self, part: str) -> Weight:
        if (weight := self.get(part)) is None:
            self.refuse(f"no {part}")
        return weight

    def number(self, part: str) -> float | None:
        """A scale that must be one positive number."""
        if (weight := self.get(part)) is None:
            return None
        values = weight.read().double().flatten()
        if not len(values) or not (values == values[0]).all() or not 0 < values[0] < np.inf:
            self.refuse(f"a {part} that is not one positive number")
        return float(values[0])

    def refuse(self, what: str) -> NoReturn:
        raise Unsupported(f"{what} in {self.name}")

    def plain(self, codes: Weight, scales: Weight, block: tuple[int, int] | None) -> Quantized:
        """Codes that are one to a byte, or FP4 in pairs along K. With no block, a scale a row."""
        element = {torch.int8: "int8", torch.float8_e4m3fn: "fp8", torch.uint8: "fp4"}
        if codes.dtype not in element or len(codes.shape) < 2:
            self.refuse(f"a weight of type {str(codes.dtype).removeprefix('torch.')} with scales")
        if codes.dtype == torch.int8:
            return self.scaled("int8", codes.shape, lambda: array(codes), scales, block)
        if codes.dtype == torch.uint8:
            shape = (*codes.shape[:-1], 2 * codes.shape[-1])
            return self.scaled("fp4", shape, lambda: unpack(array(codes), 4), scales, block)
        return self.scaled("fp8", codes.shape, lambda: array(codes).view("u1"), scales, block)

    def scaled(
        self,
        element: Element,
        shape: tuple[int, ...],
        codes: Any,
        scales: Weight,
        block: tuple[int, int] | None,
    ) -> Quantized:
        """`scales` lie as the blocks do, but for axes of size 1. As uint8 they are E8M0."""
        *experts, n, k = shape
        if experts and np.prod(scales.shape) == 1:
            one = scales.read
            scales = replace(
                scales, shape=(*experts,), read=lambda: one().flatten().repeat(experts)
            )
        if block is None:
            block = (n if np.prod(scales.shape) == np.prod(experts) else 1), k
        dtype = _E8M0 if scales.dtype == torch.uint8 else from_torch_dtype(scales.dtype)
        weight = Quantized(
            element=element,
            shape=shape,
            block=(min(block[0], n), min(block[1], k)),
            codes=codes,
            scales=lambda: array(scales).view(dtype.numpy()).reshape(grid),
            scale_type=dtype,
        )
        grid = (*experts, *weight.grid)
        if _squeezed(scales.shape) != _squeezed(grid) or not dtype.is_floating_point():
            self.refuse(
                f"scales of shape {list(scales.shape)}, where blocks of {list(block)} in a weight "
                f"{list(shape)} need {list(grid)} floats,"
            )
        return weight


def modules(stored: Weights, *markers: str) -> list[Module]:
    """Those that have a tensor whose name ends in one of `markers`."""
    prefixes = (name.removesuffix(m) for name in stored for m in markers if name.endswith(m))
    return [Module(stored, prefix) for prefix in dict.fromkeys(prefixes)]


def array(weight: Weight) -> np.ndarray:
    return weight.tensor().numpy()


def with_zeros(weight: Quantized, zeros: Any) -> Quantized:
    """Symmetric checkpoints often store zero points all the same."""
    return replace(weight, zeros=zeros) if zeros().any() else weight


def with_order(weight: Quantized, order: np.ndarray | None) -> Quantized:
    if order is None:
        return weight
    return replace(weight, codes=lambda: weight.codes().take(order, axis=-1), order=lambda: order)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
