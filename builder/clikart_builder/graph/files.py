"""Reads and writes ONNX files. Weights in external files stay on disk until they are used."""

import math
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnx_ir.passes.common
from google.protobuf.message import DecodeError

from clikart_builder.model_files import refuse_lfs_pointer
from clikart_plugins.errors import ClikartError


def read_model(path: Path) -> tuple[ir.Model, list[Path]]:
    """The model, and the files that it is made of."""
    refuse_lfs_pointer(path)
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        if not proto.graph.node or not proto.opset_import:
            raise DecodeError
    except DecodeError:
        raise ClikartError(
            f"{path} cannot be parsed as ONNX: it is truncated or corrupt. "
            "Download or export it again."
        ) from None
    model = ir.from_proto(proto)
    flatten(model)
    files: dict[str, Path] = {}
    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(tensor := value.const_value, ir.ExternalTensor):
                location = str(tensor.location)
                if location not in files:
                    files[location] = _weights_file(path, location)
                value.const_value = _mapped(tensor, files[location])
    return model, [path, *files.values()]


def flatten(model: ir.Model) -> None:
    """Inlines functions, and makes every Constant node an initializer."""
    ir.passes.common.InlinePass()(model)
    ir.passes.common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)


def write_model(model: ir.Model, path: Path) -> Path:
    """Writes the graph, and its weights beside it one at a time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Shapes and axes stay in the graph, where onnxruntime's shape inference can read them.
    ir.save(model, path, external_data=f"{path.name}.data", size_threshold_bytes=1024)
    return path


def _weights_file(model: Path, location: str) -> Path:
    file = model.parent / location
    real = file.resolve()
    # The Hugging Face cache links the model and its weights into one folder of blobs.
    beside_link = real.parent == model.resolve().parent and file.parent == model.parent
    if not (real.is_relative_to(model.parent.resolve()) or beside_link):
        raise ClikartError(
            f"{model} keeps weights in {location!r}, which is outside the model's folder. "
            "Save the model with its weights beside it."
        )
    if not file.is_file():
        raise ClikartError(
            f"{model} keeps its weights in {location}, which is missing. Put it beside the model."
        )
    refuse_lfs_pointer(file)
    return file


def _mapped(tensor: ir.ExternalTensor, file: Path) -> ir.TensorProtocol:
    """Maps the bytes anew for each reader, so that they leave memory when that reader is done."""
    dtype, shape, offset = tensor.dtype, tensor.shape, tensor.offset or 0
    size = math.ceil(tensor.size * dtype.itemsize)
    if offset + size > (found := file.stat().st_size):
        raise ClikartError(
            f"{file} is truncated: it has {found:,} bytes, and the weight {tensor.name!r} ends at "
            f"{offset + size:,}. Download or export it again."
        )

    def read() -> ir.TensorProtocol:
        raw = np.asarray(np.memmap(file, mode="r", offset=offset, shape=size))
        if dtype.bitwidth < 8:
            return ir.PackedTensor(raw, dtype, shape=shape)
        return ir.Tensor(raw.view(dtype.numpy()).reshape(shape.numpy()), dtype)

    return ir.LazyTensor(read, dtype, shape, name=tensor.name)
