"""Tells whether a saved sequence of format 1 is this model's, whatever its fingerprint says.

That format named a checkpoint by the hash of its export, which no later build can make again.
"""

import torch

from clikart_trt.cache import Snapshot
from clikart_trt.check.answers import Stepper, row_errors

ROUNDINGS = 10
"""Of the coarser type's precision: the error of a deep layer's keys, with room to spare."""
LEAST, MOST = 5e-4, 0.25


def gives_the_same_keys(runtime: Stepper, saved: Snapshot, max_tokens: int) -> bool:
    """Computes the sequence again from its token ids."""
    cache, tokens = runtime.cache, saved.token_ids.tolist()
    if not 0 < saved.length == len(tokens):
        return False
    outputs = [tensor.name for tensor in runtime.signature.outputs]
    with cache.trial():
        handle = cache.add_sequence()
        try:
            for start in range(0, len(tokens), max_tokens):
                runtime.step(
                    [handle], [tokens[start : start + max_tokens]], "last", outputs=outputs
                )
            ours = cache.snapshot(handle).attention_layers
        finally:
            cache.free(handle)
    for index, theirs in saved.attention_layers.items():
        first = max(theirs.start, ours[index].start)
        pair = [layer.between(first, saved.length) for layer in (theirs, ours[index])]
        eps = max(torch.finfo(layer.stored.dtype).eps for layer in pair)
        got, wanted = (layer.stored_as(torch.float32, (1.0, 1.0)).numpy() for layer in pair)
        if row_errors(got, wanted).max(initial=0) > min(max(ROUNDINGS * eps, LEAST), MOST):
            return False
    return True
