"""Concat bundles of real architectures, against transformers."""

import pytest
import torch

from clikart_builder import build
from clikart_trt import Runtime, SamplingParams
from tests.support import double
from tests.support.models import TINY_KV, tiny_bundle, tiny_checkpoint, tiny_model

TOKENS = torch.randint(3, 250, (3, 44), generator=torch.Generator().manual_seed(0))
STEPS = [[13, 0, 2], [1, 30, 3], [1, 1, 1], [1, 1, 1], [20, 1, 0], [1, 1, 1]]


def source_logits(family):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint(family))
    return model.requires_grad_(False)(TOKENS).logits


def check_ragged_steps(runtime, family, atol):
    expected = source_logits(family)
    handles = [runtime.cache.add_sequence() for _ in TOKENS]
    for counts in STEPS:
        spans = {
            i: slice(start, start + count)
            for i, (start, count) in enumerate(
                zip(runtime.cache.lengths(handles), counts, strict=True)
            )
            if count
        }
        chunks = [TOKENS[i, span].tolist() for i, span in spans.items()]
        got = runtime.step([handles[i] for i in spans], chunks, logits="all")
        wanted = torch.cat([expected[i, span] for i, span in spans.items()])
        torch.testing.assert_close(got.cpu(), wanted, atol=atol, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "mistral", "bloom"])
def test_padding_leaves_positions_windows_and_alibi_right(family):
    check_ragged_steps(Runtime.load(tiny_bundle(family, layout="concat")), family, atol=1e-4)


@pytest.mark.parametrize(
    ("backend", "on_double"),
    [
        ("tensorrt", True),
        ("tensorrt-rtx", True),
        pytest.param("tensorrt", False, marks=[pytest.mark.gpu, pytest.mark.tensorrt]),
        pytest.param("tensorrt-rtx", False, marks=[pytest.mark.gpu, pytest.mark.rtx]),
    ],
)
def test_on_the_tensorrt_backends(backend, on_double, tmp_path, monkeypatch):
    if on_double:
        double.install(monkeypatch)
    options = {"layout": "concat", "dtype": "float16", "verify": False, "progress": False}
    bundle = build(tiny_model("mistral"), tmp_path / "b", kv=TINY_KV, backend=backend, **options)
    check_ragged_steps(Runtime.load(bundle, backend=backend), "mistral", atol=0.05)


@pytest.mark.parametrize("speculate", [0, 3])
def test_it_generates_what_the_paged_layout_does(speculate):
    prompts = [TOKENS[i % 3, : 3 + 4 * i].tolist() * 2 for i in range(10)]
    params = [SamplingParams(max_tokens=5 + 2 * i, temperature=0) for i in range(10)]
    paged, concat = (
        Runtime.load(tiny_bundle("mistral", layout=layout)).generate(
            prompts, params, speculate=speculate
        )
        for layout in ("paged", "concat")
    )
    assert [one.token_ids for one in concat] == [one.token_ids for one in paged]


def test_a_sequence_is_copied_out_and_in():
    runtime = Runtime.load(tiny_bundle("mistral", layout="concat"))
    cache = runtime.cache
    short, long = cache.add_sequence(), cache.add_sequence()
    runtime.step([short, long], [TOKENS[0, :8].tolist(), TOKENS[1, :30].tolist()])
    runtime.step([short, long], [TOKENS[0, 8:9].tolist(), TOKENS[1, 30:31].tolist()])

    copy = cache.from_past_key_values(cache.to_past_key_values(short))
    got = runtime.step([short, copy], [TOKENS[0, 9:12].tolist()] * 2)
    torch.testing.assert_close(got, source_logits("mistral")[[0, 0], 11], atol=1e-4, rtol=0)
