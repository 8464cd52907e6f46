"""The small floats that transformers itself loads: FP8, and gpt-oss's MXFP4."""

from collections.abc import Iterator
from dataclasses import replace

from clikart_builder.graph.quantized import Activations, Quantized
from clikart_builder.sources.quantized.module import Module, Settings, Unsupported, modules
from clikart_builder.sources.weights import Weight, Weights


def fp8(settings: Settings, stored: Weights) -> Iterator[tuple[Module, Quantized]]:
    """A scale for each block, row or tensor. Despite its name, `scale_inv` multiplies."""
    if (layout := settings.get("fmt") or "e4m3") != "e4m3":
        raise Unsupported(f"FP8 weights of the {layout} kind")
    block = tuple(settings.get("weight_block_size") or ()) or None
    for found in modules(stored, "_scale_inv", "weight_scale"):
        # Stacked experts have no ".weight": theirs are `down_proj` and `down_proj_scale_inv`.
        prefix = found.prefix.removesuffix("weight")
        module, own = Module(stored, prefix), "weight" if prefix.endswith(".") else ""
        scales = module.get(f"{own}_scale_inv") or module[f"{own}_scale"]
        weight = module.plain(module[own], scales, block)
        if weight.element != "fp8":
            module.refuse(f"{weight.element} codes under a config for FP8")
        scale = module.number("input_scale") or module.number("activation_scale")
        yield module, replace(weight, activations=Activations("fp8", scale, block and block[1]))


def mxfp4(settings: Settings, stored: Weights) -> Iterator[tuple[Module, Quantized]]:
    """`blocks` are `[experts, N, K / 32, 16]`, and `scales` are their exponents."""
    for module in modules(stored, "_blocks"):
        blocks = module["_blocks"]
        if len(blocks.shape) != 4 or blocks.shape[-1] != 16:
            module.refuse(f"MXFP4 blocks of shape {list(blocks.shape)}")
        module.transposed = True
        yield module, module.plain(_in_rows(blocks), module["_scales"], (1, 32))


def _in_rows(blocks: Weight) -> Weight:
    shape = (*blocks.shape[:2], blocks.shape[2] * 16)
    return replace(blocks, shape=shape, read=lambda: blocks.read().reshape(shape))
