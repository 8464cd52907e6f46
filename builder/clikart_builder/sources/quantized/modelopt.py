"""The checkpoints that NVIDIA ModelOpt exports."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from clikart_builder.graph.quantized import Activations, Element, Quantized
from clikart_builder.sources.quantized.module import Module, Settings, Unsupported, array, modules
from clikart_builder.sources.weights import Weight, Weights

# For each algorithm: the weights' type, their usual block, and the activations' type.
_ALGORITHMS: dict[str, tuple[Element, int | None, Element | None]] = {
    "FP8": ("fp8", None, "fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8", None, "fp8"),
    "FP8_PB_WO": ("fp8", 128, None),
    "MXFP8": ("fp8", 32, "fp8"),
    "W8A16": ("int8", None, None),
    "W8A8_SQ_PER_CHANNEL": ("int8", None, "int8"),
    "W4A16_AWQ": ("int4", 128, None),
    "W4A8_AWQ": ("int4", 128, "fp8"),
    "NVFP4": ("fp4", 16, "fp4"),
    "NVFP4_AWQ": ("fp4", 16, "fp4"),
    "W4A16_NVFP4": ("fp4", 16, None),
    "W4A8_NVFP4_FP8": ("fp4", 32, "fp8"),
    "MXFP4": ("fp4", 32, "fp4"),
    "W4A16_MXFP4": ("fp4", 32, None),
    "W4A8_MXFP4_FP8": ("fp4", 32, "fp8"),
}


def modelopt(settings: Settings, stored: Weights) -> Iterator[tuple[Module, Quantized]]:
    layers = settings.get("quantized_layers") or {}
    for scheme in layers.values() or [settings]:
        if scheme.get("quant_algo") not in (*_ALGORITHMS, None):
            raise Unsupported(f"ModelOpt's {scheme['quant_algo']} weights")
    for module in modules(stored, "weight_scale"):
        # A mixed checkpoint may name a whole group of experts.
        owners = [module.name.rsplit(".", up)[0] for up in range(3)]
        scheme = next((layers[name] for name in owners if name in layers), settings)
        if scheme.get("quant_algo") not in _ALGORITHMS:
            module.refuse("scales but no quant_algo")
        yield module, _weight(module, scheme)


def _weight(module: Module, scheme: Settings) -> Quantized:
    algorithm = scheme["quant_algo"]
    element, size, inputs = _ALGORITHMS[algorithm]
    module.transposed = module.prefix.endswith("_")
    codes = module.stored[module.name] if module.transposed else module["weight"]
    scales = module["weight_scale"]
    module.used |= dict.fromkeys(codes.sources)
    factor = module.number("weight_scale_2") or 1.0
    size = size and (scheme.get("group_size") or size)
    if element == "int4" and not module.transposed:
        n, k = 2 * codes.shape[0], codes.shape[1]

        def read() -> np.ndarray:
            """A byte holds two outputs, signed, the first low."""
            pairs = array(codes).view(np.int8)
            return np.stack([pairs << 4 >> 4, pairs >> 4], axis=1).reshape(n, k)

        # The second scale of W4A8 serves its FP8 product, and is no part of the weight.
        weight = module.scaled(element, (n, k), read, scales, (1, k // scales.shape[-1]))
    else:
        block = (size if algorithm == "FP8_PB_WO" else 1, size) if size else None
        read_as = partial(_stacked, module) if module.transposed else module.plain
        weight = replace(read_as(codes, scales, block), factor=factor)
    if weight.element != element:
        module.refuse(f"{weight.element} codes under the algorithm {algorithm}")
    scale, smoothing = module.number("input_scale"), module.get("pre_quant_scale")
    if smoothing and smoothing.shape != weight.shape[-1:]:
        module.refuse("a pre_quant_scale of the wrong size")
    return replace(
        weight,
        input_factors=(lambda: array(smoothing)) if smoothing else None,
        activations=Activations(inputs, scale, size) if inputs else None,
    )


def _stacked(
    module: Module, codes: Weight, scales: Weight, block: tuple[int, int] | None
) -> Quantized:
    """The experts of Llama 4 and gpt-oss: `[experts, K, N]`, with no ".weight" in their names."""
    if scales.dtype == torch.uint8:  # The MX formats have their blocks along N there.
        return module.plain(codes, scales, block).swapped()
    return module.plain(_swapped(codes), _swapped(scales), block)


def _swapped(weight: Weight) -> Weight:
    if len(weight.shape) != 3:
        return weight
    experts, k, n = weight.shape
    return replace(weight, shape=(experts, n, k), read=lambda: weight.read().mT)
