"""Turns `KVSpecOptions` into the limits and TensorRT optimization profiles of each layout."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from clikart_plugins.ops import CrossAttention
from clikart_plugins.ops.base import Op
from clikart_plugins.state import CacheLayout
from clikart_plugins.tensorrt.inputs import (
    BLOCKS,
    ENCODER_BLOCKS,
    SEQUENCES,
    SEQUENCES_AND_ONE,
    engine_inputs,
)
from clikart_trt.bundle import program as packed
from clikart_trt.bundle.signature import Input, Role, Signature
from clikart_trt.specs import (
    DEFAULT_ENCODER_LEN,
    KVSpecOptions,
    Layout,
    Limits,
    Profile,
    Range,
    ShapeProfile,
    SpecError,
)

DEFAULT_BATCH = 8
DEFAULT_SEQ_LEN = 4096
# Rotary angles are float32, which tells positions apart only this far.
MAX_SEQ_LEN = 2**24
PACKED_MAX_TOKENS = 2048
# A concat graph holds batch x new x total scores for each head, so it takes smaller steps.
CONCAT_MAX_TOKENS = 512
# The dense layers are compute-bound from here on, so tactics tuned here suit longer steps too.
PREFILL_OPT_TOKENS = 512

POINTS = ("min", "opt", "max")
# What the last axes of an input mean, whether the graph names them or fixes them at a size.
AXES: dict[Role, tuple[str | None, ...]] = {
    "ids": ("batch", "new"),
    "embeddings": ("batch", "new", None),
    "positions": ("new",),
    "mask": ("batch", "total"),
    "pair_mask": ("new", "total"),
    "encoder_mask": ("batch", "encoder"),
    "encoder_states": ("batch", "encoder", None),
}


def kv_input_specs(
    signature: Signature, kv: KVSpecOptions, encoder_len: int | None = None
) -> dict[str, ShapeProfile]:
    """Each KV input at exactly `kv.batch`, with its past axis at min, opt and max.

    A size that the graph fixes stays as it is.
    """
    low, opt, high = _past(kv)
    ranges = {
        "batch": (kv.batch,) * 3,
        "past": (low, opt, high),
        "total": (max(low, 1), max(opt, 1), max(high, 1)),  # A static cache cannot be empty.
        "encoder": _encoder(encoder_len),
    }
    return {tensor.name: ShapeProfile.of(tensor.dims, ranges) for tensor in signature.kv}


def default_kv(model_limit: int | None = None, batch: int = DEFAULT_BATCH) -> KVSpecOptions:
    """A modest range that generates, for a model of at most `model_limit` positions."""
    past = min(model_limit or DEFAULT_SEQ_LEN, DEFAULT_SEQ_LEN) - 1
    return KVSpecOptions(batch=batch, past_len_opt=min(past, 512), past_len_max=past)


def make_profiles(
    kv_list: Sequence[KVSpecOptions],
    layout: Layout,
    signature: Signature,
    ops: Sequence[Op],
    *,
    max_tokens: int | None = None,
    encoder_len: int | None = None,
    model_limit: int | None = None,
) -> tuple[Limits, tuple[Profile, ...]]:
    """A prefill-shaped profile for each of `kv_list`, and a decode-shaped one if it has a past.

    `model_limit`, the model's positions, caps the default `max_tokens` of a prefill-only build.
    """
    limits = _limits(kv_list, layout, max_tokens, model_limit)
    if layout == "concat":
        profiles = _concat_profiles(kv_list, signature, limits, encoder_len)
    else:
        profiles = _packed_profiles(kv_list, layout, signature, ops, limits)
    distinct: list[Profile] = []
    for profile in profiles:
        if all(profile.dims != kept.dims for kept in distinct):
            distinct.append(profile)
    return limits, tuple(distinct)


def _limits(
    kv_list: Sequence[KVSpecOptions],
    layout: Layout,
    max_tokens: int | None,
    model_limit: int | None,
) -> Limits:
    if not kv_list:
        raise SpecError("kv is an empty list. Give at least one KVSpecOptions, or None.")
    batch = max(kv.batch for kv in kv_list)
    past = max(kv.past_len_max for kv in kv_list)
    if max_tokens is None:
        most = CONCAT_MAX_TOKENS if layout == "concat" else PACKED_MAX_TOKENS
        reach = batch * (past + 1) if past else model_limit or most
        max_tokens = max(batch, min(most, reach))
    if max_tokens < batch:
        raise SpecError(
            f"max_tokens is {max_tokens}, but one step of {batch} sequences has at least {batch} "
            "tokens. Raise --max-tokens or lower --batch."
        )
    longest = past + 1 if past else max_tokens
    if longest > MAX_SEQ_LEN:
        raise SpecError(
            f"The range reaches {longest:,} tokens, and no sequence can exceed {MAX_SEQ_LEN:,}. "
            f"Lower {'--past-len' if past else '--max-tokens'}."
        )
    return Limits(max_sequences=batch, max_seq_len=longest, max_tokens=max_tokens)


def _packed_profiles(
    kv_list: Sequence[KVSpecOptions],
    layout: CacheLayout,
    signature: Signature,
    ops: Sequence[Op],
    limits: Limits,
) -> list[Profile]:
    shapes = {tensor.name: tensor.dims for tensor in packed.Interface.of(signature).inputs}
    shapes |= {name: tensor.dims for name, tensor in engine_inputs(ops, layout).items()}

    def make(kv: KVSpecOptions, *, decode: bool) -> Profile:
        sequences = (1, kv.batch, kv.batch)
        opt_tokens = max(kv.batch, min(PREFILL_OPT_TOKENS, limits.max_tokens))
        dims = {
            packed.TOKENS: sequences if decode else (1, opt_tokens, limits.max_tokens),
            packed.ROWS: sequences if decode else (1, kv.batch, limits.max_rows),
            SEQUENCES: sequences,
            SEQUENCES_AND_ONE: _sum(sequences, (1, 1, 1)),
        }
        if layout == "paged":
            # The cache has one table for all profiles, so each must admit its full width.
            keys = (kv.past_len_min + 1, kv.past_len_opt + 1, limits.max_seq_len)
            low, opt, high = (ceil(count / limits.block_size) for count in keys)
            dims[BLOCKS] = (low, opt, high)
            for cross in (op for op in ops if isinstance(op, CrossAttention)):
                width = ceil(cross.encoder_len / limits.block_size)
                dims[ENCODER_BLOCKS] = (width, width, width)
        inputs = {name: ShapeProfile.of(shape, dims) for name, shape in shapes.items()}
        return Profile("decode" if decode else "prefill", dims, inputs)

    profiles = []
    for kv in kv_list:
        profiles.append(make(kv, decode=False))
        if kv.past_len_max:
            profiles.append(make(kv, decode=True))
    return profiles


def _concat_profiles(
    kv_list: Sequence[KVSpecOptions], signature: Signature, limits: Limits, encoder_len: int | None
) -> list[Profile]:
    _check_fixed_batch(signature, limits.max_sequences)
    fixed = {axis: size for _, axis, size in _fixed_axes(signature)}
    grows = any("past" in tensor.dims for tensor in signature.kv)
    if signature.capacity is not None and limits.max_seq_len > signature.capacity:
        raise SpecError(
            f"{signature.kv[0].name} is a static cache of {signature.capacity} tokens, but the "
            f"range asks for {limits.max_seq_len}. Use --past-len {signature.capacity - 1} or less."
        )

    def make(batch: int, past: Range, *, decode: bool) -> Profile:
        longest = 1 if decode else min(limits.max_tokens, limits.max_seq_len)
        dims = {
            "batch": (1, batch, batch),
            "new": (1, min(longest, max(1, PREFILL_OPT_TOKENS // batch)), longest),
            "past": past,
            "encoder": _encoder(encoder_len),
        } | {axis: (size, size, size) for axis, size in fixed.items()}
        if grows:
            dims["total"] = _sum(past, dims["new"])
        elif signature.capacity is not None:
            dims["total"] = (signature.capacity,) * 3
        else:  # A graph that fixes its new tokens writes padding after the last real one.
            width = limits.max_seq_len + dims["new"][0] - 1
            dims["total"] = (dims["new"][0], width, width)
        inputs = {tensor.name: ShapeProfile.of(tensor.dims, dims) for tensor in signature.inputs}
        values = {tensor.name: past for tensor in signature.having("past_length")}
        values |= {tensor.name: (tensor.fill,) * 3 for tensor in signature.having("constant")}
        if not any("encoder" in tensor.dims for tensor in signature.inputs):
            del dims["encoder"]
        profile = Profile("decode" if decode else "prefill", dims, inputs, values)
        check_profile(profile, signature)
        return profile

    profiles = []
    for kv in kv_list:
        profiles.append(make(kv.batch, _past(kv), decode=False))
        if kv.past_len_max:
            profiles.append(make(kv.batch, _past(kv), decode=True))
    if not any(kv.batch == limits.max_sequences and not kv.past_len_min for kv in kv_list):
        profiles.insert(0, make(limits.max_sequences, (0, 0, 0), decode=False))
    return profiles


def check_profile(profile: Profile, signature: Signature) -> None:
    """Refuses a concat profile whose min, opt or max shapes no single step can have.

    TensorRT builds such a profile without a word, and fails only when it runs.
    """
    for point in POINTS:
        sizes: dict[str, tuple[str, int]] = {}
        for tensor in signature.inputs:
            shape = getattr(profile.inputs[tensor.name], point)
            for axis, size in zip(_axes(tensor), shape, strict=True):
                if axis is not None and sizes.setdefault(axis, (tensor.name, size))[1] != size:
                    name, first = sizes[axis]
                    raise _impossible(
                        profile, point, f"{name} has {axis}={first}, but {tensor.name} has {size}"
                    )
        if {"past", "new", "total"} <= sizes.keys():
            (key, past), (ids, new), (mask, total) = sizes["past"], sizes["new"], sizes["total"]
            if past + new != total:
                raise _impossible(
                    profile,
                    point,
                    f"{key} holds {past} past tokens and {ids} has {new} new ones, so {mask} must "
                    f"cover {past + new}, but it covers {total}",
                )


def _impossible(profile: Profile, point: str, cause: str) -> SpecError:
    return SpecError(
        f"The {profile.kind} profile is impossible at {point}: {cause}. "
        "Export the model with these axes dynamic."
    )


def _axes(tensor: Input) -> list[str | None]:
    """What each of the input's axes means, or None for heads, head size and the like."""
    by_role = AXES.get(tensor.role, ())
    meanings = [None] * (len(tensor.dims) - len(by_role)) + list(by_role)
    return [
        dim if isinstance(dim, str) else meaning
        for dim, meaning in zip(tensor.dims, meanings, strict=True)
    ]


def _fixed_axes(signature: Signature) -> list[tuple[str, str, int]]:
    """The input, meaning and size of each axis that a profile would vary but the graph fixes."""
    return [
        (tensor.name, axis, dim)
        for tensor in signature.inputs
        for axis, dim in zip(_axes(tensor), tensor.dims, strict=True)
        if axis is not None and isinstance(dim, int)
    ]


def _check_fixed_batch(signature: Signature, batch: int) -> None:
    """A graph for one sequence serves any batch, as the runtime gives it each in turn."""
    for name, axis, size in _fixed_axes(signature):
        if axis == "batch" and 1 < size < batch:
            raise SpecError(
                f"{name} fixes the batch at {size}, but the range asks for {batch}. "
                f"Use --batch {size}, or export the model with a dynamic batch."
            )


def _past(kv: KVSpecOptions) -> Range:
    return kv.past_len_min, kv.past_len_opt, kv.past_len_max


def _encoder(encoder_len: int | None) -> Range:
    length = DEFAULT_ENCODER_LEN if encoder_len is None else encoder_len
    if length < 1:
        raise SpecError(f"encoder_len must be at least 1, not {length}.")
    return 1, length, length


def _sum(a: Range, b: Range) -> Range:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


def without_added(profiles: Sequence[Profile], signature: Signature) -> list[Profile]:
    """Concat profiles for the source's own file, which lacks the embeddings that a build adds."""
    own = [tensor.name for tensor in signature.source_inputs]
    return [replace(p, inputs={name: p.inputs[name] for name in own}) for p in profiles]


def trtexec_flags(profiles: Sequence[Profile]) -> list[str]:
    """The profiles as arguments of `trtexec`, to be quoted with `shlex.join`."""
    flags = []
    for index, profile in enumerate(profiles):
        flags.append(f"--profile={index}")
        for point in POINTS:
            shapes = [
                f"{_trtexec_name(name)}:{'x'.join(map(str, getattr(shape, point))) or 'scalar'}"
                for name, shape in profile.inputs.items()
            ]
            flags.append(f"--{point}Shapes={','.join(shapes)}")
    return flags


def _trtexec_name(name: str) -> str:
    return f"'{name}'" if ":" in name else name


def polygraphy_flags(profiles: Sequence[Profile]) -> list[str]:
    """The profiles as arguments of `polygraphy run --trt`, to be quoted with `shlex.join`."""
    flags = []
    for profile in profiles:
        for point in POINTS:
            flags.append(f"--trt-{point}-shapes")
            flags += [
                f"{name}:[{','.join(map(str, getattr(shape, point)))}]"
                for name, shape in profile.inputs.items()
            ]
    return flags
