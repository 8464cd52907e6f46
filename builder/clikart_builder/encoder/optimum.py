"""Joins optimum's encoder to the projections that make its cross keys, which lie in a decoder."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from clikart_builder.decoder.load import with_branch
from clikart_builder.decoder.normalize import upgrade_opset, widen
from clikart_builder.graph.edit import BOOL, constant, extract, name_of, op, replace
from clikart_builder.graph.files import read_model
from clikart_builder.model_files import SourceError
from clikart_trt.bundle.signature import Signature

ENCODER, FIRST_STEP = "encoder_model", "decoder_model"
MERGED, WITH_PAST = "decoder_model_merged", "decoder_with_past_model"


def encoder_files(decoder: Path) -> tuple[Path, Path] | None:
    """The encoder beside a decoder, and the file that holds the decoder's first step."""
    for stem, first in ((MERGED, MERGED), (WITH_PAST, FIRST_STEP)):
        if decoder.name.startswith(stem):
            rest = decoder.name.removeprefix(stem)
            if (encoder := decoder.with_name(ENCODER + rest)).is_file():
                return encoder, decoder.with_name(first + rest)
    return None


def joined(encoder_file: Path, first_step: Path, decoder: Signature) -> tuple[ir.Model, list[Path]]:
    """The graph that `encoder_of` takes, and the files that it is made of."""
    encoder, files = _read(encoder_file)
    source, *masks = sorted(encoder.graph.inputs, key=lambda value: "mask" in name_of(value))
    if any("mask" not in name_of(value) for value in masks):
        names = [value.name for value in encoder.graph.inputs]
        raise SourceError(
            f"{encoder_file} takes {names}, and an encoder may have one input beside its mask. "
            "Name the decoder's file to build it alone."
        )
    for mask in masks:
        _fill_with_ones(mask, source)
    states = encoder.graph.outputs[0]
    made = {tensor.name: states for tensor in decoder.having("encoder_states")}
    if cross := decoder.having("cross_key", "cross_value"):
        if not first_step.is_file():
            raise SourceError(
                f"{first_step} is missing, and only it makes the cross-attention keys. Put it "
                "beside the encoder, or name the decoder's file to build it alone."
            )
        step, more = _read(first_step)
        outputs, files = _first_step(step, states), files + more
        for tensor in cross:
            if (name := tensor.name.replace("past_key_values", "present")) not in outputs:
                raise SourceError(f"{first_step} has no output {name}, for the {tensor.name}.")
            made[tensor.name] = outputs[name]
    results = [op.Identity(value) for value in made.values()]
    for result, (name, value) in zip(results, made.items(), strict=True):
        result.name, result.type = name, value.type
    return extract([source], results, encoder.opset_imports), files


def _read(path: Path) -> tuple[ir.Model, list[Path]]:
    model, files = read_model(path)
    widen(model)
    model = with_branch(model, past=False)
    upgrade_opset(model)
    return model, files


def _first_step(step: ir.Model, states: ir.Value) -> dict[str, ir.Value]:
    """Its outputs by name, for one token after the encoder's `states`."""
    for value in step.graph.inputs:
        assert value.dtype is not None and value.shape is not None
        if value.dtype.is_floating_point() and len(value.shape) == 3:
            replace(value, states)
        elif "encoder" in name_of(value) and "mask" in name_of(value):
            _fill_with_ones(value, states)
        else:
            one = "mask" in name_of(value) and value.dtype != BOOL
            replace(value, constant(np.full([1] * len(value.shape), one, value.dtype.numpy())))
    return {name_of(value): value for value in step.graph.outputs}


def _fill_with_ones(mask: ir.Value, like: ir.Value) -> None:
    """One sequence has no padding."""
    assert mask.dtype is not None
    replace(mask, op.Expand(np.ones((), mask.dtype.numpy()), op.Shape(like, end=2)))
