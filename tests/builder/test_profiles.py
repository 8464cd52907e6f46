import argparse
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clikart_builder.layouts.profiles import (
    POINTS,
    check_profile,
    default_kv,
    kv_input_specs,
    make_profiles,
    polygraphy_flags,
    trtexec_flags,
)
from clikart_plugins.ops.attention.params import AttentionParams
from clikart_trt import ClikartError, KVSpecOptions, ShapeProfile
from clikart_trt.bundle.signature import Input, Signature
from clikart_trt.specs import Limits

RANGE = KVSpecOptions(batch=4, past_len_opt=100, past_len_max=999)
FULL = AttentionParams(heads=4, kv_heads=2, head_dim=32, scale=1.0)


def decoder(batch="batch", new="new", past="past", total="total", extra=(), capacity=None):
    inputs = (
        Input(name="ids", role="ids", dtype="int64", dims=(batch, new)),
        Input(name="mask", role="mask", dtype="int64", dims=(batch, total)),
        Input(name="key", role="key", dtype="float32", dims=(batch, 2, past, 32)),
        Input(name="value", role="value", dtype="float32", dims=(batch, 2, past, 32)),
    )
    return Signature(inputs=(*inputs, *extra), logits="logits", vocab=9, capacity=capacity)


def profiles(*kv, layout="concat", signature=None, layers=(FULL,), **options):
    return make_profiles(kv, layout, signature or decoder(), layers, **options)


def test_kv_inputs_are_specced_at_exactly_the_batch():
    wanted = ShapeProfile((4, 2, 0, 32), (4, 2, 100, 32), (4, 2, 999, 32))
    assert kv_input_specs(decoder(), RANGE) == {"key": wanted, "value": wanted}
    assert kv_input_specs(decoder(), KVSpecOptions())["key"].max == (1, 2, 0, 32)


def test_concat_derives_the_mask_and_widens_the_batch():
    limits, (prefill, decode) = profiles(RANGE, max_tokens=200)
    assert limits == Limits(max_sequences=4, max_seq_len=1000, max_tokens=200)
    assert (prefill.kind, decode.kind) == ("prefill", "decode")
    assert decode.inputs["key"] == ShapeProfile((1, 2, 0, 32), (4, 2, 100, 32), (4, 2, 999, 32))
    assert decode.inputs["ids"] == ShapeProfile((1, 1), (4, 1), (4, 1))
    assert decode.inputs["mask"] == ShapeProfile((1, 1), (4, 101), (4, 1000))
    assert prefill.inputs["key"] == decode.inputs["key"]
    assert prefill.inputs["mask"].max == (4, 1199)


def test_concat_always_has_a_profile_for_an_empty_past():
    _, found = profiles(KVSpecOptions(4, 128))
    assert [(p.kind, p.dims["past"]) for p in found] == [
        ("prefill", (0, 0, 0)),
        ("prefill", (128, 128, 128)),
        ("decode", (128, 128, 128)),
    ]


@pytest.mark.parametrize("layout", ["concat", "paged", "continuous"])
def test_a_prefill_only_sequence_reaches_max_tokens(layout):
    limits, found = profiles(KVSpecOptions(2), layout=layout, max_tokens=77)
    assert (limits.max_seq_len, [profile.kind for profile in found]) == (77, ["prefill"])
    assert profiles(KVSpecOptions(2), layout=layout, model_limit=60)[0].max_seq_len == 60


def test_paged_ranges_bound_the_block_table():
    kv = KVSpecOptions(batch=4, past_len_min=16, past_len_opt=100, past_len_max=999)
    _, (prefill, decode) = profiles(kv, layout="paged", max_tokens=600)
    assert decode.inputs["kvcache_start"] == ShapeProfile((1, 2), (4, 7), (4, 63))
    assert decode.inputs["cu_seqlens_q"] == ShapeProfile((2,), (5,), (5,))
    assert decode.inputs["input_ids"] == ShapeProfile((1,), (4,), (4,))
    assert prefill.inputs["input_ids"] == ShapeProfile((1,), (512,), (600,))
    assert prefill.inputs["logit_rows"] == ShapeProfile((1,), (4,), (256,))


def test_each_row_group_has_its_own_index_inputs():
    layers = (FULL, replace(FULL, window=8), FULL)
    _, (prefill, _) = profiles(RANGE, layout="continuous", layers=layers)
    assert list(prefill.inputs)[3:] == [
        *("cu_seqlens_q", "cu_seqlens_k", "kvcache_start", "slot_ids"),
        *("cu_seqlens_k.1", "kvcache_start.1", "slot_ids.1"),
    ]
    assert prefill.inputs["kvcache_start.1"].max == (4,)


def test_the_default_range_stops_at_the_models_limit():
    assert default_kv() == KVSpecOptions(batch=8, past_len_opt=512, past_len_max=4095)
    assert default_kv(131072) == default_kv()
    assert default_kv(256, batch=1) == KVSpecOptions(batch=1, past_len_opt=255, past_len_max=255)


def test_a_static_cache_is_as_long_as_a_sequence():
    length = Input(name="length", role="past_length", dtype="int64", dims=())
    _, (_, decode) = profiles(RANGE, signature=decoder(past="total", extra=[length]))
    assert decode.inputs["key"].max == (4, 2, 1000, 32)
    assert decode.values == {"length": (0, 100, 999)}


def test_fixed_sizes_stay_fixed():
    signature = decoder(batch=4, new=1, past=1024, total=1024, capacity=1024)
    _, (only,) = profiles(RANGE, signature=signature)
    assert only.inputs["ids"] == ShapeProfile((4, 1), (4, 1), (4, 1))
    assert only.dims["total"] == (1024, 1024, 1024)


def test_a_graph_for_one_sequence_takes_any_batch():
    limits, found = profiles(RANGE, signature=decoder(batch=1))
    assert (limits.max_sequences, found[0].dims["batch"]) == (4, (1, 1, 1))
    assert kv_input_specs(decoder(batch=1), RANGE)["key"].max == (1, 2, 999, 32)


def test_the_encoder_axis():
    cross = Input(name="cross", role="cross_key", dtype="float32", dims=("batch", 2, "encoder", 32))
    _, (prefill, _) = profiles(RANGE, signature=decoder(extra=[cross]), encoder_len=70)
    assert prefill.inputs["cross"] == ShapeProfile((1, 2, 1, 32), (4, 2, 70, 32), (4, 2, 70, 32))
    # Whisper fixes the length of the encoder's output, but its mask may still be dynamic.
    states = Input(name="states", role="encoder_states", dtype="float32", dims=("batch", 1500, 8))
    _, (prefill, _) = profiles(RANGE, signature=decoder(extra=[cross, states]))
    assert prefill.inputs["cross"].min == (1, 2, 1500, 32)


@pytest.mark.parametrize(
    ("kv", "options", "cause"),
    [
        ((), {}, "empty list"),
        ((KVSpecOptions(1, 10**9),), {}, "no sequence can exceed 16,777,216. Lower --past-len"),
        ((RANGE,), {"max_tokens": 3}, "max_tokens is 3, but one step of 4 sequences"),
        ((RANGE,), {"encoder_len": 0}, "encoder_len must be at least 1"),
        ((RANGE,), {"signature": decoder(batch=2)}, "ids fixes the batch at 2.*--batch 2"),
        (
            (RANGE,),
            {"signature": decoder(past=64, total=64, capacity=64)},
            "key is a static cache of 64 tokens.*--past-len 63",
        ),
        (
            (KVSpecOptions(1, 256),),
            {"signature": decoder(new=256, total=256)},
            "key holds 256 past tokens and ids has 256 new ones, so mask must cover 512, but it "
            "covers 256",
        ),
    ],
)
def test_refusals_name_the_cause(kv, options, cause):
    with pytest.raises(ClikartError, match=cause):
        profiles(*kv, **options)


def test_inputs_that_disagree_are_named():
    _, (_, decode) = profiles(RANGE)
    shapes = replace(decode.inputs["value"], opt=(4, 2, 99, 32))
    with pytest.raises(ClikartError, match="at opt: key has past=100, but value has 99"):
        check_profile(replace(decode, inputs=decode.inputs | {"value": shapes}), decoder())


@st.composite
def ranges(draw):
    low, opt, high = sorted(draw(st.lists(st.integers(0, 5000), min_size=3, max_size=3)))
    batch = draw(st.integers(1, 600))
    return KVSpecOptions(batch=batch, past_len_min=low, past_len_opt=opt, past_len_max=high)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(ranges(), min_size=1, max_size=3), st.sampled_from(["concat", "paged"]))
def test_any_ranges_give_ordered_profiles_that_cover_the_limits(kv, layout):
    limits, found = profiles(*kv, layout=layout)
    for profile in found:
        assert all(0 <= low <= opt <= high for low, opt, high in profile.dims.values())
    if layout == "concat":
        widest = (limits.max_sequences, 2, 0, 32)
        assert any(p.kind == "prefill" and p.inputs["key"].admits(widest) for p in found)
    else:
        table = (limits.max_sequences, -(-limits.max_seq_len // limits.block_size))
        step = {"kvcache_start": table, "logit_rows": (limits.max_rows,)}
        assert any(all(p.inputs[name].admits(step[name]) for name in step) for p in found)


def test_trtexec_flags():
    scalar = Input(name="length:0", role="past_length", dtype="int64", dims=())
    flags = trtexec_flags(profiles(RANGE, signature=decoder(extra=[scalar]))[1])
    assert [flags[0], flags[4]] == ["--profile=0", "--profile=1"]
    assert flags[7] == (
        "--maxShapes=ids:4x1,mask:4x1000,key:4x2x999x32,value:4x2x999x32,'length:0':scalar"
    )


def test_polygraphy_reads_its_flags_back():
    from polygraphy.tools.args import DataLoaderArgs, ModelArgs, TrtConfigArgs
    from polygraphy.tools.args.base import ArgGroups

    groups = ArgGroups({kind: kind() for kind in (ModelArgs, DataLoaderArgs, TrtConfigArgs)})
    parser = argparse.ArgumentParser()
    for group in groups.values():
        group.register(groups)
    for group in groups.values():
        group.add_parser_args(parser)
    _, made = profiles(RANGE)
    arguments = parser.parse_args(polygraphy_flags(made))
    for group in groups.values():
        group.parse(arguments)
    for read, profile in zip(groups[TrtConfigArgs].profile_dicts, made, strict=True):
        assert {name: [tuple(shape) for shape in three] for name, three in read.items()} == {
            name: [getattr(shapes, point) for point in POINTS]
            for name, shapes in profile.inputs.items()
        }
