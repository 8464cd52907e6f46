"""The weights that ops own: one safetensors file for each op, which all backends share.

A file holds each weight in the type that the source stored it in.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from clikart_trt.bundle.reader import Bundle

FOLDER = "weights"


def weights_file(index: int) -> str:
    """Of the model's op number `index`."""
    return f"{FOLDER}/{index:03}.safetensors"


def write_weights(folder: Path, index: int, weights: Mapping[str, torch.Tensor]) -> Path:
    path = folder / weights_file(index)
    path.parent.mkdir(exist_ok=True)
    save_file({name: weight.contiguous() for name, weight in weights.items()}, path)
    return path


def load_weights(
    bundle: Bundle, device: torch.device, dtype: torch.dtype | None
) -> dict[int, dict[str, torch.Tensor]]:
    """Copies on `device`, by the op's index. Plain floats become `dtype`, unless that is None."""
    copy = not bundle.in_place
    loaded: dict[int, dict[str, torch.Tensor]] = {}
    for index, op in enumerate(bundle.manifest.ops):
        if op.weights:
            name = weights_file(index)
            with bundle.reading(name), safe_open(bundle.file(name), "pt") as file:
                loaded[index] = {
                    key: file.get_tensor(key).to(device, None if own.dtype else dtype, copy=copy)
                    for key, own in op.weights.items()
                }
    return loaded
