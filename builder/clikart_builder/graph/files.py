"""Reads and writes ONNX files. Weights in external files stay on disk until they are used."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnx_ir.passes.common
from google.protobuf.message import DecodeError

from clikart_builder.graph.weights import Rows
from clikart_builder.meter import advance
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
    for graph in model.graphs():  # One that is a graph's output would be left as it is.
        for index, value in enumerate(graph.outputs):
            if (node := value.producer()) is not None and node.op_type == "Constant":
                graph.append(copy := ir.node("Identity", [value]))
                graph.outputs[index] = output = copy.outputs[0]
                output.name, value.name = value.name, f"{value.name}_constant"
                output.type, output.shape = value.type, value.shape
    ir.passes.common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)


def write_model(model: ir.Model, path: Path) -> Path:
    """Writes the graph, and its weights beside it one at a time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _write(model, path, {})
    return path


def write_models(models: Sequence[ir.Model], paths: Sequence[Path], shared: str) -> None:
    """Into one folder. A large weight that several have is written once, in the file `shared`."""
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    wholes = [{id(t): t for t in map(_whole, _large(model).values())} for model in models]
    uses = Counter(key for own in wholes for key in own)
    tensors = [tensor for own in wholes for key, tensor in own.items() if uses[key] > 1]
    written = _write_weights(tensors, paths[0].with_name(shared)) if tensors else {}
    for model, path in zip(models, paths, strict=True):
        _write(model, path, written)
        advance()


_Places = dict[int, tuple[str, int]]
"""By the id of a tensor, its file and offset."""


def _large(model: ir.Model) -> dict[ir.Value, ir.TensorProtocol]:
    """Shapes and axes stay in the graph, where onnxruntime's shape inference can read them."""
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return {v: t for v in values if (t := v.const_value) is not None and t.nbytes > 1024}


def _whole(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return tensor.whole if isinstance(tensor, Rows) else tensor


def _write(model: ir.Model, path: Path, written: _Places) -> None:
    large = _large(model)
    own = [tensor for tensor in map(_whole, large.values()) if id(tensor) not in written]
    places = written | _write_weights(own, path.with_name(f"{path.name}.data"))
    try:
        for value, tensor in large.items():
            (file, offset), shape = places[id(_whole(tensor))], ir.Shape(tensor.shape.numpy())
            offset += tensor.offset if isinstance(tensor, Rows) else 0
            value.const_value = ir.ExternalTensor(
                file, offset, tensor.nbytes, tensor.dtype, shape=shape, name=str(value.name)
            )
        ir.save(model, path, format="protobuf")
    finally:
        for value, tensor in large.items():
            value.const_value = tensor


def _write_weights(tensors: Sequence[ir.TensorProtocol], path: Path) -> _Places:
    places: _Places = {}
    with path.open("wb") as file:
        for tensor in tensors:
            if id(tensor) not in places:
                file.write(bytes(-file.tell() % 64))
                places[id(tensor)] = path.name, file.tell()
                if tensor.dtype.bitwidth < 8:
                    file.write(tensor.tobytes())
                else:  # With no copy.
                    file.write(tensor.numpy().ravel().view("u1").data)
    return places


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
