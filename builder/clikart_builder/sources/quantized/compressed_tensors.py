"""compressed-tensors, which llm-compressor writes."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import torch

from clikart_builder.graph.quantized import (
    Activations,
    Element,
    Quantized,
    column_order,
    signed,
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

_FORMATS = {None, "dense", "mixed-precision", "mxfp8-quantized"} | {
    f"{kind}-quantized" for kind in ("int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack")
}
_STACKED = re.compile(r"(.+\.experts)\.(gate_up|up|down)_proj\.(\w+)")
_ELEMENTS: dict[tuple[str, int], Element] = {("float", 8): "fp8", ("float", 4): "fp4"}
_ELEMENTS |= {("int", bits): "int4" if bits <= 4 else "int8" for bits in range(2, 9)}


def compressed_tensors(settings: Settings, stored: Weights) -> Iterator[tuple[Module, Quantized]]:
    groups = list((settings.get("config_groups") or {}).values())
    if not all(isinstance(group, dict) for group in groups):
        raise Unsupported("config_groups that only name a preset")
    for holder in (settings, *groups, settings.get("sparsity_config") or {}):
        if holder.get("format") not in _FORMATS:
            raise Unsupported(f"weights in the {holder['format']} format")
    for transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        if any(not step["location"].startswith("weight") for step in transform["apply"]):
            raise Unsupported(f"{transform.get('type')} transforms that run with the model")
    for module in modules(stored, "weight_scale"):
        yield module, _first_that_fits(module, [g for g in groups if g.get("weights")])


def unstacked(stored: Weights) -> Weights:
    """Undoes llm-compressor's `repack_moe`, which stacks each tensor of the experts' layers."""

    def piece(stack: Weight, index: int, part: int, parts: int) -> torch.Tensor:
        return torch.atleast_1d(stack.read()[index]).chunk(parts)[part]

    found = Weights()
    for name, stack in stored.items():
        if not (match := _STACKED.fullmatch(name)):
            found[name] = stack
            continue
        roles, (height, *width) = match[2].split("_"), stack.shape[1:] or (1,)
        for index, (part, role) in product(range(stack.shape[0]), enumerate(roles)):
            read = partial(piece, stack, index, part, len(roles))
            own = replace(stack, shape=(height // len(roles), *width), read=read)
            found[f"{match[1]}.{index}.{role}_proj.{match[3]}"] = own
    return found


def _first_that_fits(module: Module, groups: list[Settings]) -> Quantized:
    """A group that names the module comes first. Else it is one of those that name a class."""

    def rank(target: str) -> int:
        if target.startswith("re:"):
            return 1 if re.match(target[3:], module.name) else 4
        if not target[:1].isupper():
            return 0 if target == module.name else 4
        return 2 if ("Embedding" in target) == bool(re.search("embed|wte", module.name)) else 3

    failure = Unsupported(f"scales but no config group for {module.name}")
    for index, group in enumerate(sorted(groups, key=lambda g: min(map(rank, g["targets"])))):
        try:
            weight = _weight(module, group["weights"])
            return replace(weight, activations=_activations(module, group))
        except Unsupported as error:
            failure = failure if index else error
    raise failure


def _weight(module: Module, scheme: Settings) -> Quantized:
    kind, bits = scheme.get("type", "int"), scheme.get("num_bits", 8)
    if (element := _ELEMENTS.get((kind, bits))) is None:
        module.refuse(f"{bits}-bit {kind} weights")
    block, scales = None, module["weight_scale"]
    if scheme.get("block_structure") and scheme.get("strategy") == "block":
        block = tuple(scheme["block_structure"])
    elif (scheme.get("group_size") or -1) > 0:
        block = 1, scheme["group_size"]
    codes, sizes = module.get("weight_packed") or module["weight"], module.get("weight_shape")
    if codes.dtype == torch.int32 and kind == "int" and sizes:
        shape = tuple(array(sizes).tolist())
        if codes.shape != (*shape[:-1], -(-shape[-1] * bits // 32)):
            module.refuse(f"codes of other than {bits} bits")

        def read() -> np.ndarray:
            return signed(unpack(array(codes), bits)[..., : shape[-1]], bits)

        weight = module.scaled(element, shape, read, scales, block)
    else:
        weight = module.plain(codes, scales, block)
        if weight.element != ("int8" if kind == "int" else element):
            module.refuse(f"{weight.element} codes under a config for {element}")
        weight = replace(weight, element=element)
    weight = replace(weight, factor=1 / (module.number("weight_global_scale") or 1))

    if (points := module.get("weight_zero_point")) is not None:
        grid = (*weight.shape[:-2], *weight.grid)

        def zeros() -> np.ndarray:
            found = array(points)
            if points.dtype != torch.int32:
                return found.astype(np.float32).reshape(grid)
            return signed(unpack(found.mT, bits)[..., : grid[-2]], bits).mT.reshape(grid)

        weight = with_zeros(weight, zeros)
    elif not scheme.get("symmetric", True):
        module.refuse("asymmetric weights with no weight_zero_point")
    if (groups := module.get("weight_g_idx")) is not None and array(groups).min() >= 0:
        try:
            weight = with_order(weight, column_order(array(groups), weight.block[1]))
        except ValueError as error:
            module.refuse(str(error))
    return weight


def _activations(module: Module, group: Settings) -> Activations | None:
    scheme, scales = group.get("input_activations"), module.get("input_scale")
    module.get("input_zero_point")
    inverse = module.number("input_global_scale")
    if not scheme or not (element := _ELEMENTS.get((scheme.get("type"), scheme.get("num_bits")))):
        return None
    if element == "fp4":
        return Activations(element, inverse and 1 / inverse, scheme.get("group_size"))
    # TensorRT has no zero points, so asymmetric activations get a scale for each token instead.
    static = scales and np.prod(scales.shape) == 1 and scheme.get("symmetric", True)
    scale = module.number("input_scale") if static and not scheme.get("dynamic") else None
    return Activations(element, scale, scheme.get("group_size"))
