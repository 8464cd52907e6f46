"""A checkpoint's bundle takes embeddings among ids, and gives hidden states, as transformers."""

from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from clikart_builder.verification import verify
from clikart_trt import ClikartError, Engine, KVSpecOptions, Runtime, SamplingParams
from clikart_trt.backends import host
from clikart_trt.cache.host.digests import block_digests, root_digest
from clikart_trt.tokens import read_tokens
from tests.support import double
from tests.support.double import memory
from tests.support.generation import assert_all_freed
from tests.support.models import tiny_bundle, tiny_checkpoint

KEPT = ("hidden_states", "hidden_states.1")
KV = KVSpecOptions(batch=3, past_len_opt=16, past_len_max=127)


def image(seed, rows=20):
    return np.random.default_rng(seed).normal(0, 0.12, (rows, 128)).astype(np.float32)


@cache
def source(family):
    model = AutoModelForCausalLM.from_pretrained(
        tiny_checkpoint(family), attn_implementation="eager"
    )
    return model.requires_grad_(False)


def embedded(family, parts):
    """`inputs_embeds` for a list of id lists and embeddings."""
    embed = source(family).get_input_embeddings()
    rows = [embed(torch.tensor(p)) if isinstance(p, list) else torch.as_tensor(p) for p in parts]
    return torch.cat(rows)[None]


def greedy(parts, count, **settings):
    settings |= {"max_new_tokens": count, "eos_token_id": -1, "do_sample": False}
    return source("llama").generate(inputs_embeds=embedded("llama", parts), **settings)[0].tolist()


def params(count=8, **settings):
    return SamplingParams(max_tokens=count, ignore_eos=True, **{"temperature": 0} | settings)


def assert_steps_as_transformers(runtime, family, tolerance):
    steps = [
        [[[5, 9], image(0), [7]], [torch.tensor(image(1, 3))], [[8, 200, 31]]],
        [[image(2, 1)], [[4]], [image(3, 1)]],
        *[[[[6]], [image(4, 1)], [[7]]]] * 2,
        [[[6]], [[3]], [[7]]],
    ]
    handles, seen = [runtime.cache.add_sequence() for _ in range(3)], [[], [], []]
    for chunks in steps:
        given = [parts[0] if len(parts) == 1 else parts for parts in chunks]
        got = runtime.step(handles, given, outputs=["logits", *KEPT])
        for row, parts in enumerate(chunks):
            seen[row] += parts
            theirs = source(family)(
                inputs_embeds=embedded(family, seen[row]), output_hidden_states=True
            )
            wanted = theirs.logits, theirs.hidden_states[-1], theirs.hidden_states[1]
            for ours, expected in zip(got.values(), wanted, strict=True):
                expected = expected[0, -1]
                assert (ours[row].cpu() - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    ("family", "layout"), [("gemma2", "paged"), ("gpt2", "continuous"), ("llama", "concat")]
)
def test_mixed_steps_give_transformers_logits_and_hidden_states(family, layout):
    """Gemma scales its embeddings, and GPT-2 adds positions to them."""
    bundle = tiny_bundle(family, layout=layout, outputs=KEPT, kv=KV)
    assert_steps_as_transformers(Runtime.load(bundle), family, 1e-4)


@pytest.mark.parametrize(
    ("backend", "layout"),
    [(host.TENSORRT, "paged"), (host.RTX, "continuous"), (host.TENSORRT, "concat")],
)
def test_on_the_double_with_capture(monkeypatch, backend, layout):
    double.install(monkeypatch)
    memory.imitate_capture(monkeypatch)
    bundle = tiny_bundle(layout=layout, outputs=KEPT, kv=KV, backend=backend)
    assert_steps_as_transformers(Runtime.load(bundle), "llama", 0.02)


@pytest.mark.gpu
def test_on_the_double_with_real_kernels(monkeypatch):
    double.install(monkeypatch, device="cuda")
    bundle = tiny_bundle(outputs=KEPT, kv=KV, backend=host.TENSORRT)
    assert_steps_as_transformers(Runtime.load(bundle, cuda_graphs=False), "llama", 0.02)


def test_verify_compares_every_output():
    report = verify(tiny_bundle("gemma2", outputs=KEPT, kv=KV), quick=True)
    assert report.passed and all(f"in {name} " in str(report) for name in KEPT)


def test_generation_in_chunks_with_preemption_samples_and_drafts():
    runtime = Runtime.load(tiny_bundle(), num_blocks=8)
    prompts = [[[5, 9], image(0, 28), [7]], [image(1, 30)], [[5, 6, 7], image(2, 2), [5, 6]]]
    with Engine(runtime, max_step_tokens=11, speculate=3) as engine:
        requests = [engine.submit(parts, params(24, n=2)) for parts in prompts]
        list(engine.run())
    assert engine.counters.preemptions
    for parts, request in zip(prompts, requests, strict=True):
        assert [c.token_ids for c in request.completions] == [greedy(parts, 24)] * 2
    assert requests[2].completions[0].prompt_token_ids == [5, 6, 7, -1, -1, 5, 6]
    assert_all_freed(runtime)


@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")
def test_every_way_to_write_a_prompt_and_a_penalty_that_passes_over_embeddings():
    runtime, x = Runtime.load(tiny_bundle()), image(0, 4)
    for prompts in (x, [x], torch.tensor(x)[None], [[x[:1], x[1:]]], x.astype(np.float64)):
        (completion,) = runtime.generate(prompts, params(repetition_penalty=5.0))
        assert completion.token_ids == greedy([x], 8, repetition_penalty=5.0)
    for prompts in ([x, 5, 9], [[x, [5, 9]]], [[x, torch.tensor([5]), [], 9]]):
        assert [c.token_ids for c in runtime.generate(prompts, params())] == [
            greedy([x, [5, 9]], 8)
        ]


def test_one_image_twice_shares_keys_and_two_images_never_do():
    runtime, text = Runtime.load(tiny_bundle()), list(range(10, 26))
    first, other = image(0, 32), image(0, 32)
    other[20, 77] = np.nextafter(other[20, 77], 1)

    def cached(picture):
        (completion,) = runtime.generate([[text, picture, [7]]], params(2))
        assert completion.token_ids == greedy([text, picture, [7]], 2)
        return completion.cached_tokens

    assert [cached(p) for p in (first, first.copy(), other, image(1, 32))] == [0, 48, 32, 16]
    # Blocks that `step` fills, a token at a time and through a fork, are found as well.
    cache, picture = runtime.cache, image(2, 17)
    parent = cache.add_sequence()
    runtime.step([parent], [picture[:15]])
    child = cache.fork(parent)
    runtime.step([child], [picture[15:16]])
    assert cache.length(cache.add_sequence(picture)) == 16
    assert cache.length(cache.add_sequence([*[2**32 - 1] * 16, 7])) == 0


def test_a_saved_sequence_keeps_its_keys_and_lends_none_past_its_first_embedding(tmp_path):
    runtime, text = Runtime.load(tiny_bundle()), list(range(10, 26))
    handle = runtime.cache.add_sequence()
    runtime.step([handle], [[text, image(0, 16)]])
    runtime.cache.save(handle, tmp_path / "saved")
    fresh = Runtime.load(tiny_bundle())
    loaded = fresh.cache.load(tmp_path / "saved")
    torch.testing.assert_close(fresh.step([loaded], [[7]]), runtime.step([handle], [[7]]))
    assert fresh.cache.length(fresh.cache.add_sequence([text, image(1, 16), [7]])) == 16


def test_the_places_of_embeddings_among_ids_are_hashed():
    x = image(0, 1)
    blocks = [read_tokens(parts, np.array) for parts in ([x, 0], [0, x], [x, x], [-1, 0], [0, 0])]
    assert len({block_digests(root_digest(None), block, 2)[0] for block in blocks}) == len(blocks)


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [
        (np.zeros((2, 64), np.float32), "size 128, not 64"),
        ([image(0), np.zeros((2, 64), np.float32)], "different sizes"),
        (np.zeros(128, np.float32), r"floats of shape \[128\]"),
        (torch.zeros(0, 128), "at least one token"),
        (np.full((1, 128), 1e300), "NaN or infinity"),
        ([image(0), -1], "out of range"),
        ([image(0), "text"], "whole numbers"),
    ],
)
def test_bad_embeddings_are_refused_and_change_nothing(tokens, cause):
    runtime = Runtime.load(tiny_bundle())
    handle = runtime.cache.add_sequence()
    with pytest.raises(ClikartError, match=cause):
        runtime.step([handle], [tokens])
    with pytest.raises(ClikartError, match=cause):
        runtime.generate([tokens])
    with pytest.raises(ClikartError, match=r"no output 'hidden_states'.*--outputs"):
        runtime.step([handle], [[1]], outputs=["hidden_states"])
    assert runtime.cache.length(handle) == 0
