"""The keys that a packed graph's cross-attention reads while a build runs it."""

import torch

from clikart_builder.decoder.oracle import encoder_results
from clikart_builder.layouts.packed.pack import Packed
from clikart_plugins.ops import CrossAttention
from clikart_trt.cache.encoder import Encoded, EncoderInputs

KeysAndValues = torch.Tensor
"""`[2, keys, kv_heads, head_dim]`."""


def cross_keys(packed: Packed) -> dict[int, list[KeysAndValues]]:
    """By the op's index, those of each of the encoder's samples."""
    ops = {index: op for index, op in enumerate(packed.ops) if isinstance(op, CrossAttention)}
    if not ops:
        return {}
    assert packed.decoder is not None
    inputs = EncoderInputs(packed.decoder.signature.inputs, None)
    specs = [op.state("paged") for op in ops.values()]
    samples = [
        inputs.by_layer(Encoded(0, {n: torch.from_numpy(a) for n, a in result.items()}), specs)
        for result in encoder_results(packed.decoder)
    ]
    return {
        index: [sample[layer].stored.swapaxes(1, 2) for sample in samples]
        for layer, index in enumerate(ops)
    }
