"""Rounds a float weight to the nearest int8, FP8 or int4, with no calibration."""

import tempfile
import weakref
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
import torch
from onnxruntime.capi._pybind_state import quantize_matmul_4bits

from clikart_builder import meter
from clikart_builder.graph.quantized import Element, Quantized, Read, signed, unpack
from clikart_builder.model_files import SourceError
from clikart_plugins.cuda.diskcache import cache_folder

INT4_BLOCK = 64
"""The smallest that full TensorRT promises to take."""
_AT_ONCE = 1 << 20


class Quantizer:
    """Keeps what it makes in a file with no name, which goes when the last weight does."""

    def __init__(self, element: Element) -> None:
        self.element = element
        cache_folder("exports").mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=cache_folder("exports"))  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __call__(self, name: str, weight: torch.Tensor) -> Quantized:
        """`weight` is `[..., N, K]`, in any float type."""
        shape, k = tuple(weight.shape), weight.shape[-1]
        start, scales = self._file.tell(), []
        for rows in _few_rows(weight):
            codes, factors = _int4(rows) if self.element == "int4" else _by_row(rows, self.element)
            if not np.isfinite(factors).all() or rows.sum().isnan():
                raise SourceError(f"{name} holds numbers that are not finite, or are too large.")
            self._file.write(codes.data)
            scales.append(factors)
            meter.read(rows.numel())
        stored = self._since(start, codes.dtype, shape[:-1])
        start = self._file.tell()
        self._file.write(np.concatenate(scales).data)
        in_blocks = self.element == "int4"
        return Quantized(
            element=self.element,
            shape=shape,
            block=(1, min(INT4_BLOCK, k) if in_blocks else k),
            codes=(lambda: signed(unpack(stored(), 4)[..., :k], 4)) if in_blocks else stored,
            scales=self._since(start, factors.dtype, shape[:-1]),
            scale_type=ir.DataType.from_numpy(factors.dtype),
        )

    def _since(self, start: int, dtype: np.dtype, rows: tuple[int, ...]) -> Read:
        self._file.flush()
        size = self._file.tell() - start

        def read() -> np.ndarray:
            raw = np.memmap(self._file, mode="r", offset=start, shape=size)
            self._file.seek(0, 2)
            return np.asarray(raw).view(dtype).reshape(*rows, -1)

        return read


def _few_rows(weight: torch.Tensor) -> Iterator[torch.Tensor]:
    for matrix in weight if weight.ndim > 2 else [weight]:
        for rows in matrix.split(max(1, _AT_ONCE // matrix.shape[-1])):
            yield rows.float()


def _int4(rows: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """onnxruntime's quantizer. Each block's largest weight becomes -8, so scales have signs."""
    columns = torch.nn.functional.pad(rows, (0, -rows.shape[1] % INT4_BLOCK)).T.contiguous()
    (k, n), blocks = columns.shape, len(columns) // INT4_BLOCK
    packed, scales = np.zeros((n, k // 2), np.uint8), np.zeros((n, blocks), np.float32)
    unused = np.zeros((n, -(-blocks // 2)), np.uint8)
    quantize_matmul_4bits(packed, columns.numpy(), scales, unused, INT4_BLOCK, n, k, True)
    with np.errstate(over="ignore"):
        return packed, scales.astype(np.float16)


def _by_row(rows: torch.Tensor, element: Element) -> tuple[np.ndarray, np.ndarray]:
    """The quantizer of compressed-tensors, as llm-compressor runs it for W8A16 and FP8."""
    from compressed_tensors import quantization as library

    kind = "int" if element == "int8" else "float"
    how = library.QuantizationArgs(num_bits=8, type=kind, strategy="channel")
    scales, _ = library.utils.calculate_qparams(rows.amin(1, True), rows.amax(1, True), how)
    codes = library.quantize(rows, scales, None, how, dtype=how.pytorch_dtype()).contiguous()
    return (codes if element == "int8" else codes.view(torch.uint8)).numpy(), scales.numpy()
