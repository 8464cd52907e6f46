"""GPTQ and AWQ: unsigned codes packed into words, with a zero point for each group."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from onnx_ir.tensor_adapters import from_torch_dtype

from clikart_builder.graph.quantized import (
    Quantized,
    Read,
    column_order,
    signed,
    transpose,
    unpack,
)
from clikart_builder.sources.quantized.module import (
    Module,
    Settings,
    Unsupported,
    array,
    modules,
    with_order,
    with_zeros,
)
from clikart_builder.sources.weights import Weight, Weights

# Where AWQ's GEMM layout keeps each of eight outputs in a word.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def gptq(settings: Settings, stored: Weights) -> Iterator[tuple[Module, Quantized]]:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if settings.get("is_marlin_format") or layout not in ("gptq", "gptq_v2"):
        named = "marlin" if settings.get("is_marlin_format") else layout
        raise Unsupported(f"GPTQ weights in the {named} layout")
    for module in modules(stored, "qweight"):
        yield module, _gptq(module, settings, less_one=layout == "gptq")


def _gptq(module: Module, settings: Settings, less_one: bool) -> Quantized:
    """`qweight` is `[K / per word, N]`, and `qzeros` is `[groups, N / per word]`."""
    packed, points, scales = module["qweight"], module["qzeros"], module["scales"]
    word, n = 8 * packed.dtype.itemsize, packed.shape[1]
    # A module may have other bits than the config, so they come from the shapes.
    bits = points.shape[1] * word // n
    if bits not in (2, 3, 4, 8) or (bits == 3 and word != 32):
        module.refuse(f"{bits}-bit codes")
    groups = module.get("g_idx")
    k = groups.shape[0] if groups else packed.shape[0] * word // bits

    def zeros() -> np.ndarray:
        words = array(points)
        if less_one and bits == 3:
            return signed((unpack(words, bits)[:, :n] + 1) & 7, bits).T
        if less_one:  # GPTQModel subtracts whole words, so a zero point of 0 borrows.
            words = words + words.dtype.type(sum(1 << at for at in range(0, word, bits)))
        return signed(unpack(words, bits)[:, :n], bits).T

    def codes() -> np.ndarray:
        return signed(unpack(transpose(array(packed)), bits)[:, :k], bits)

    weight = _grouped(module, settings, (n, k), bits, codes, scales, zeros)
    try:
        return with_order(weight, column_order(array(groups), weight.block[1]) if groups else None)
    except ValueError as error:
        module.refuse(str(error))


def awq(settings: Settings, stored: Weights) -> Iterator[tuple[Module, Quantized]]:
    layout = settings.get("checkpoint_format") or settings.get("format") or settings.get("version")
    layout = str(layout or "gemm").lower()
    bits = settings.get("bits") or settings.get("w_bit") or 4
    if "llm" in str(settings.get("backend")).lower():
        layout = "llm-awq"
    if layout != "gemm" or bits != 4:
        raise Unsupported(f"{bits}-bit AWQ weights in the {layout} layout")
    for module in modules(stored, "qweight"):
        yield module, _awq(module, settings)


def _awq(module: Module, settings: Settings) -> Quantized:
    """`qweight` is `[K, N / 8]`, and `qzeros` is `[groups, N / 8]`."""
    packed, points, scales = module["qweight"], module["qzeros"], module["scales"]
    k, n = packed.shape[0], 8 * packed.shape[1]

    def numbers(words: Weight) -> np.ndarray:
        by_word = transpose(unpack(array(words), 4)).reshape(n // 8, 8, -1)
        return signed(by_word[:, _AWQ_PLACES].reshape(n, -1), 4)

    weight = _grouped(
        module, settings, (n, k), 4, lambda: numbers(packed), scales, lambda: numbers(points)
    )
    # Where no linear layer could take AWQ's scales, the activation before this one divides by them.
    parent = module.name.rpartition(".")[0]
    for name in (f"{parent}.act.scales", f"{parent}.gelu_impl.scales"):
        if (divisors := module.stored.get(name)) and divisors.shape == (k,) and k != n:
            module.used[name] = None
            return replace(weight, input_factors=lambda: 1 / array(divisors).astype(np.float32))
    return weight


def _grouped(
    module: Module,
    settings: Settings,
    shape: tuple[int, int],
    bits: int,
    codes: Read,
    scales: Weight,
    zeros: Read,
) -> Quantized:
    (n, k), groups = shape, scales.shape[0]
    size = settings.get("group_size") or settings.get("q_group_size") or k
    if size < 0 or -(-k // size) != groups:  # This module has its own.
        size = k // groups
    if scales.shape != (-(-k // size), n) or zeros().shape != (n, groups):
        module.refuse(f"scales or zero points that do not fit a weight {[n, k]}")
    weight = Quantized(
        element="int8" if bits > 4 else "int4",
        shape=shape,
        block=(1, size),
        codes=codes,
        scales=lambda: array(scales).T,
        scale_type=from_torch_dtype(scales.dtype),
    )
    return with_zeros(weight, zeros)
