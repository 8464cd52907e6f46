"""A checkpoint's tensors, which stay in their files until they are read."""

import json
import math
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import safetensors
import torch
from onnx_ir.tensor_adapters import from_torch_dtype

from clikart_builder.graph.edit import FLOAT, constant, replace
from clikart_builder.graph.weights import Retyped, Transposed
from clikart_builder.model_files import SourceError, first_line, refuse_lfs_pointer

_TYPES = {
    "BOOL": torch.bool, "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32,
    "F64": torch.float64, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32,
    "I64": torch.int64, "U8": torch.uint8, "U16": torch.uint16, "U32": torch.uint32,
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor that is read each time it is needed. Subclass it to change its form in the graph."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]
    """Its value, as transformers computes with it. A quantized weight comes dequantized."""
    sources: tuple[str, ...]
    """The checkpoint's tensors that it is made from. A tensor that no weight names is unused."""
    parts: Mapping[str, Sequence["Weight"]] = field(default_factory=dict, kw_only=True)
    """What transformers converts into it on load, such as each expert's matrix, by name pattern."""

    def tensor(self) -> ir.TensorProtocol:
        """As a lazy ONNX tensor, in its own type."""
        dtype = from_torch_dtype(self.dtype)

        def read() -> ir.Tensor:
            raw = self.read().contiguous().reshape(-1).view(torch.uint8).numpy()
            return ir.Tensor(raw.view(dtype.numpy()).reshape(self.shape), dtype)

        return ir.LazyTensor(read, dtype, ir.Shape(self.shape))

    def bind(self, placeholder: ir.Value, transposed: bool) -> None:
        """Puts the weight where the graph reads `placeholder`, which has the model's type.

        A matrix that is `transposed` is read as `[inputs, outputs]`. An override may put any nodes
        of opset 23 there, and may edit the readers.
        """
        tensor = Transposed(self.tensor()) if transposed else self.tensor()
        if tensor.dtype != (wanted := placeholder.dtype or FLOAT):
            tensor = Retyped(tensor, wanted)
        value = constant(tensor)
        value.name = placeholder.name
        replace(placeholder, value)


Weights = dict[str, Weight]


def read_weights(files: Sequence[Path]) -> Weights:
    """Every tensor of safetensors or pickled `files`, by its name there."""
    weights: Weights = {}
    for file in files:
        refuse_lfs_pointer(file)
        try:
            found = _safetensors(file) if file.suffix == ".safetensors" else _pickled(file)
        except (OSError, SourceError):
            raise
        except Exception as error:  # neither library's errors have a common base
            raise SourceError(
                f"Cannot load {file}: {first_line(error)}. Download or save it again."
            ) from error
        if twice := sorted(found.keys() & weights.keys()):
            raise SourceError(
                f"{file} holds {twice[0]}, and so does another file of the checkpoint. Remove the "
                "file that does not belong to it."
            )
        weights |= found
    return weights


def _safetensors(file: Path) -> Weights:
    """Each reader maps the bytes anew, so that they leave memory when that reader is done."""
    safetensors.safe_open(file, "pt")  # It checks the header against the file.
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    header.pop("__metadata__", None)
    weights = {}
    for name, entry in header.items():
        if entry["dtype"] not in _TYPES:
            raise SourceError(f"{file} holds {name} as {entry['dtype']}, which is not supported.")
        shape, dtype = tuple(entry["shape"]), _TYPES[entry["dtype"]]
        read = partial(_mapped, file, start + entry["data_offsets"][0], shape, dtype)
        weights[name] = Weight(shape, dtype, read, (name,))
    return weights


def _mapped(file: Path, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype)
    raw = np.memmap(file, mode="c", offset=offset, shape=size)
    aligned = raw.copy() if offset % dtype.itemsize else raw
    return torch.from_numpy(aligned).view(dtype).reshape(shape)


def _pickled(file: Path) -> Weights:
    tensors = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    return {
        name: Weight(tuple(tensor.shape), tensor.dtype, tensor.detach, (name,))
        for name, tensor in tensors.items()
    }
