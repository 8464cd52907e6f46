"""Checks embeddings against the model that is to take them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from clikart_plugins.errors import ClikartError
from clikart_trt.generation.params import RequestError
from clikart_trt.generation.prompts import checked_token_ids
from clikart_trt.tokens import AnyTokens, Tokens, has_embeddings, is_float_array, read_tokens

if TYPE_CHECKING:
    from clikart_trt.bundle.signature import Signature
    from clikart_trt.runner import Runner

_GIVE_TABLE = "For ids, give its embedding table to Runtime.load as `embedding_table`."


def checked_tokens(given: Any, runner: Runner) -> AnyTokens:
    """At least one token, each of a kind and size that the model takes."""
    size, count = runner.signature.embedding_size, runner.id_count

    def check_ids(ids: Any) -> np.ndarray:
        if not count:
            raise ClikartError(f"This model takes embeddings [tokens, {size}]. {_GIVE_TABLE}")
        return checked_token_ids(ids, count)

    if not size and has_embeddings(given):
        raise RequestError(
            "Tokens must be whole numbers: this bundle takes no embeddings. Build it from a "
            "checkpoint, or from an ONNX decoder that takes them.",
            "prompt",
        )
    try:
        tokens = read_tokens(given, check_ids)
    except ClikartError as error:
        raise RequestError(str(error), "prompt") from None
    if isinstance(tokens, Tokens) and (found := tokens.embeddings.shape[1]) != size:
        raise RequestError(f"This model's embeddings have size {size}, not {found}.", "prompt")
    return tokens


def require_generative(runner: Runner) -> None:
    """Generation samples an id from the logits, and feeds it back."""
    if not runner.signature.logits:
        raise ClikartError("This model has no vocabulary to sample from. Use Runtime.step.")
    if not runner.id_count:
        raise ClikartError(
            "This model takes only embeddings, so sampled ids cannot be fed back. "
            f"{_GIVE_TABLE} Or use Runtime.step."
        )


def checked_table(table: np.ndarray | torch.Tensor, signature: Signature) -> torch.Tensor:
    size = signature.embedding_size
    if signature.id_count:
        raise ClikartError("This model has an embedding table of its own. Drop `embedding_table`.")
    if not is_float_array(table) or table.shape[1:] != (size,) or len(table) < signature.vocab:
        got = f"shape {list(table.shape)}" if is_float_array(table) else type(table).__name__
        raise ClikartError(
            f"embedding_table must be floats [{signature.vocab or 'ids'}, {size}], not {got}."
        )
    if isinstance(table, torch.Tensor):
        return table.detach().clone()
    return torch.from_numpy(table.astype(np.float32))
