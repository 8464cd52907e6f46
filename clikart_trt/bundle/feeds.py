"""Fills the inputs of a decoder with past and present tensors, other than those tensors."""

import ml_dtypes
import numpy as np

from clikart_trt.bundle.signature import Input, Signature


def control_feeds(
    signature: Signature, ids: np.ndarray, positions: np.ndarray, real: np.ndarray, past: int
) -> dict[str, np.ndarray]:
    """Every input that follows from the step itself, by name.

    `ids` and `positions` are `[batch, new]`. `real` is `[batch, total]` bool, and false on padding.
    The new tokens take the columns from `past` on.
    """
    feeds = {}
    for tensor in signature.inputs:
        value: np.ndarray
        match tensor.role:
            case "ids":
                value = ids
            case "positions":
                value = positions if len(tensor.dims) > 1 else positions[0]
                if len(tensor.dims) == 3:
                    value = np.repeat(value[None], int(tensor.dims[0]), axis=0)
            case "mask":
                value = real
            case "pair_mask":
                value = _pair_mask(tensor, real, past, ids.shape[1])
            case "past_length" | "constant":
                shape = [len(ids) if dim == "batch" else int(dim) for dim in tensor.dims]
                value = np.full(shape, past if tensor.role == "past_length" else tensor.fill)
            case _:
                continue
        feeds[tensor.name] = np.asarray(value, tensor.dtype, order="C")
    return feeds


def _pair_mask(tensor: Input, real: np.ndarray, past: int, new: int) -> np.ndarray:
    causal = np.arange(real.shape[1]) <= past + np.arange(new)[:, None]
    seen = real[:, None, None, :] & causal
    if tensor.dtype == "bool":
        return seen
    return np.where(seen, 0, ml_dtypes.finfo(tensor.dtype).min)
