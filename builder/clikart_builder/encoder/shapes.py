"""Finds the shape of an encoder's input, which exporters and configs seldom state in full."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir

from clikart_builder.model_files import SourceError
from clikart_trt.specs import Shape

TOKENS = 7
"""Unlike the other sizes that are traced."""


def find_shape(
    declared: Sequence[int | None] | None,
    is_ids: bool,
    config: dict[str, Any],
    takes: Callable[[Shape], bool],
) -> tuple[Shape, int | None]:
    """A shape for one sequence that the encoder `takes`, and the axis along which it may vary.

    `declared` has the sizes that are known, and None for the others.
    """
    for shape, axis in [((1, TOKENS), 1)] if is_ids else _candidates(config):
        if declared is not None:
            varies_elsewhere = axis and None in declared[1:] and any(declared[axis : axis + 1])
            if len(declared) != len(shape) or varies_elsewhere:
                continue
            shape = (1, *(own or size for own, size in zip(declared[1:], shape[1:], strict=True)))
        if takes(shape):
            if axis is None or (declared is not None and declared[axis]):
                return shape, None
            shorter = (*shape[:axis], shape[axis] // 2, *shape[axis + 1 :])
            return shape, axis if takes(shorter) else None
    raise SourceError(
        "The encoder takes no text, spectrogram, waveform or image of the sizes in config.json. "
        "Export it with optimum, with fixed sizes but for its batch, and build that folder."
    )


def find_input_shape(
    value: ir.Value, config: dict[str, Any], takes: Callable[[Shape], bool]
) -> tuple[Shape, int | None]:
    declared = value.shape and [dim if isinstance(dim, int) else None for dim in value.shape]
    is_ids = bool(value.dtype and value.dtype.is_integer())
    return find_shape(declared or None, is_ids, config, takes)


def _candidates(config: dict[str, Any]) -> Iterator[tuple[Shape, int | None]]:
    """An image, a spectrogram either way round, and a second of sound."""
    own = config | (config["encoder"] if isinstance(config.get("encoder"), dict) else {})
    size = own.get("image_size") or 224
    height, width = (size, size) if isinstance(size, int) else size
    if "image_size" in own:
        yield (1, own.get("num_channels", 3), height, width), None
    bins = own.get("num_mel_bins") or own.get("input_feat_per_channel") or 80
    for stride in (2, 1, 4):
        frames = stride * (own.get("max_source_positions") or 100)
        yield (1, bins, frames), 2
        yield (1, frames, bins), 1
    yield (1, 16_000), 1
    yield (1, 3, height, width), None
