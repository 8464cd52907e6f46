"""The graph of the concat layout: the decoder itself, with its past and present tensors."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir
from rich.filesize import decimal

from clikart_builder.decoder.detect import cache_path
from clikart_builder.decoder.load import Decoder
from clikart_builder.graph.edit import (
    FLOAT,
    attribute,
    constant,
    extract,
    op,
    operand,
    replace,
    tidy,
)
from clikart_builder.graph.trace import TraceError
from clikart_builder.layouts.survey import NotPageable, Survey, cropped_error
from clikart_plugins.errors import ClikartError
from clikart_plugins.ops import ExpertsParams
from clikart_plugins.ops.base import Op
from clikart_trt.specs import Limits

_MOST_GATHERED_BYTES = 4 << 30


def concat_graph(decoder: Decoder, max_seq_len: int, *, pageable: bool) -> ir.Model:
    """It has the signature's names for its dimensions, and only the outputs that we read."""
    signature, model = decoder.signature, tidy(decoder.model)
    if any(
        t.length_axis == 0 or (len(t.dims) == 3 and t.dims[0] not in ("batch", 1))
        for t in signature.kv
    ):
        raise ClikartError(
            "The first axis of the model's cache is not the batch alone, which only "
            "`--layout paged` and `continuous` take."
        )
    if any(t.dims[2] != signature.tokens.dims[1] for t in signature.having("pair_mask")):
        raise ClikartError(
            "The model's 4-D mask has no row for each token, which only `--layout paged` and "
            "`continuous` take."
        )
    with suppress(NotPageable, TraceError):
        _fit_outputs(Survey(model, signature, max_seq_len), pageable)
        model = tidy(model)
    with suppress(NotPageable):
        _lengthen_tables(Survey(model, signature, max_seq_len=0))
    drop_nan_guards(model.graph)
    if signature.capacity is None:
        _lower_cache_updates(model.graph)
    outputs = {value.name: value for value in model.graph.outputs}
    kept = [outputs[tensor.name] for tensor in signature.outputs]
    for value in kept:
        value.shape = None
    for value, tensor in zip(model.graph.inputs, signature.inputs, strict=True):
        dims = [signature.capacity or d if d == "total" else d for d in tensor.dims]
        value.shape = ir.Shape(dims)
        if tensor.role == "constant":
            replace(value, constant(np.full(value.shape.numpy(), tensor.fill, tensor.dtype)))
        elif tensor.present is not None:
            kept.append(outputs[tensor.present])
            kept[-1].shape = ir.Shape(["total" if dim == "past" else dim for dim in dims])
    return extract(model.graph.inputs, kept, model.opset_imports)


def check_gathered_experts(ops: Sequence[Op], limits: Limits) -> None:
    """The layout has no ops, so a step copies an expert's matrix for each token that chose it."""
    sizes = (
        2 * each.top_k * matrices.rows * matrices.columns
        for each in ops
        if isinstance(each, ExpertsParams)
        for matrices in each.matrices.values()
    )
    if (size := limits.max_tokens * max(sizes, default=0)) > _MOST_GATHERED_BYTES:
        raise ClikartError(
            "The model is a mixture of experts, and the concat layout copies the weights of each "
            f"token's experts: {decimal(size)} in a step of {limits.max_tokens:,} tokens. Build "
            "with `--layout paged`, which reads them in place."
        )


def _fit_outputs(survey: Survey, pageable: bool) -> None:
    """The runtime's buffers take outputs `[batch, new, ...]`, and presents with every token."""
    signature = survey.signature
    for tensor in signature.having("key", "value"):
        if (kept := survey.kept_rows(tensor)) is not None:
            path = cache_path(survey.inputs[tensor.name], survey.from_tokens)
            assert path is not None and path.append is not None and path.present is not None
            if not pageable:  # Paging proves that a window hides the dropped tokens.
                raise cropped_error(tensor, kept)
            replace(path.present, path.append.outputs[0])
    outputs = survey.model.graph.outputs
    for output in signature.outputs:
        value = next(value for value in outputs if value.name == output.name)
        if len(survey.shapes(value)[0]) != 2 + len(output.shape):
            shape = op.Concat(op.Shape(survey.ids, end=1), [-1, *output.shape], axis=0)
            shaped = op.Reshape(value, shape)
            shaped.name, shaped.dtype, value.name = value.name, FLOAT, "flat"
            outputs[outputs.index(value)] = shaped


def _lengthen_tables(survey: Survey) -> None:
    """A profile's max has both the longest past and the most new tokens, though no step does.

    TensorRT checks the shapes there too, so a table that is cut at their sum must reach it.
    """
    for node, axis in list(survey.table_cuts()):
        table = operand(node, 0)
        node.replace_input_with(0, op.Concat(table, table, axis=axis))


def _lower_cache_updates(graph: ir.Graph) -> None:
    """TensorRT takes TensorScatter only on a cache of fixed length."""
    for node in graph:
        if node.op_type == "TensorScatter" and attribute(node, "mode", "linear") == "linear":
            cache, rows, starts = (operand(node, slot) for slot in range(3))
            rank = len(cache.shape or ())
            axis = attribute(node, "axis", -2) % rank
            steps = op.Range(0, op.Gather(op.Shape(rows), axis), 1)
            places = op.Add(
                op.Reshape(starts, [-1] + [1] * (rank - 1)),
                op.Reshape(steps, [-1] + [1] * (rank - 1 - axis)),
            )
            written = op.ScatterElements(cache, op.Expand(places, op.Shape(rows)), rows, axis=axis)
            written.type = cache.type
            replace(node.outputs[0], written)


def drop_nan_guards(graph: ir.Graph) -> None:
    """TensorRT fails to build attention that has `Where(IsNaN(p), 0, p)` after its softmax.

    The guard is for padding rows, whose keys are all masked by -inf. A finite mask needs none.
    """
    for node in graph:
        source = operand(node, 0).producer() if node.op_type == "IsNaN" else None
        if source is not None and source.op_type == "Softmax":
            for guard in node.outputs[0].consumers():
                if guard.op_type == "Where" and operand(guard, 2) is source.outputs[0]:
                    replace(guard.outputs[0], source.outputs[0])
        if node.op_type == "ConstantOfShape" and (fill := attribute(node, "value")) is not None:
            node.attributes["value"] = ir.AttrTensor("value", _finite(fill))
    for value in graph.initializers.values():
        if value.const_value is not None:
            value.const_value = _finite(value.const_value)


def _finite(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if tensor.size == 1 and tensor.numpy().item() == -np.inf:
        # Far enough from the limit that several masks add up to a finite number.
        return ir.Tensor(np.full(tensor.shape.numpy(), -1e30, np.float32))
    return tensor
