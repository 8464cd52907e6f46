"""The reference against transformers' logits processors, and the kernels against the reference."""

import json
import math
import re
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import generation

from benchmarks.sampling import count_step, main
from clikart_plugins.cuda.compiler import compile_source
from clikart_plugins.sampling import reference
from clikart_plugins.sampling.base import NOT_A_NUMBER, Biases, Masks
from clikart_plugins.sampling.kernel import source_for
from clikart_trt import Engine, Runtime, SamplingParams
from clikart_trt.backends import host
from clikart_trt.generation import RequestError, sampling
from tests.shim import ShimLauncher
from tests.support import double, toy
from tests.support.generation import Hooked

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
LOGITS = torch.randn(24, generator=torch.Generator().manual_seed(0)) * 2
PROMPT, OUTPUT = [3, 20, 20, 7], [1, 1, 1, 20, 13]
HISTORY = np.array(PROMPT + OUTPUT, np.int32)


def draw(settings, machine, seeds=None, logits=LOGITS, steering=()):
    """One token for each of `settings`, all in one batch."""
    count, device = len(settings), torch.device("cuda" if machine == "cuda" else "cpu")
    find = (lambda device: ShimLauncher()) if machine == "shim" else sampling.launcher_for
    with mock.patch.object(sampling, "launcher_for", find):
        sampler = sampling.Sampler(count, 16, count, logits.shape[-1], device)
    entries, positions = np.arange(count)[::-1], np.full(count, len(HISTORY))
    for entry, params, seed in zip(entries, settings, seeds or range(count), strict=True):
        params = SamplingParams(**params).with_defaults({})
        sampler.configure(entry, SimpleNamespace(params=params, prompt=PROMPT, seed=seed), 0)
        sampler.write(entry, 0, HISTORY)
    logits = logits.expand(count, -1).to(device)
    tokens = sampler.sample(logits, entries, positions, *steering).wait()
    kept = sampler.read(entries, positions).cpu().numpy()
    assert ((kept == tokens) | (tokens == NOT_A_NUMBER)).all() and kept.min() >= 0
    return tokens


def expected(settings, logits=LOGITS):
    params = SamplingParams(**settings).with_defaults({})
    ids = torch.from_numpy(HISTORY).long()[None]
    scores = generation.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(
        ids, logits[None]
    )
    counts = torch.bincount(torch.tensor(OUTPUT), minlength=len(logits))
    scores = scores - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
    for processor in (
        generation.TemperatureLogitsWarper(params.temperature),
        generation.TopKLogitsWarper(params.top_k or len(logits)),
        generation.TopPLogitsWarper(params.top_p),
        generation.MinPLogitsWarper(params.min_p),
    ):
        scores = processor(ids, scores)
    return scores[0].softmax(0).numpy()


SETTINGS = [
    {},
    {"temperature": 0.5},
    {"top_k": 3},
    {"top_k": 999},
    {"top_p": 0.7},
    {"top_p": 0.0},
    {"min_p": 0.2},
    {"repetition_penalty": 2.0},
    {"frequency_penalty": -0.9, "presence_penalty": 1.0},
    {"temperature": 2.0, "top_k": 9, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.3},
]


WIDE_CUTS = [
    {"top_p": 0.05},
    {"top_p": 0.9},
    {"top_p": 0.99, "temperature": 0.4},
    {"top_k": 20, "top_p": 0.95},
    {"top_k": 2000},
    {"top_k": 3000, "top_p": 0.9},
]


@pytest.mark.parametrize("machine", ["cpu", GPU])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_draws_follow_the_distribution(settings, machine):
    want, draws = expected(settings), 3000
    got = np.bincount(draw([settings] * draws, machine), minlength=len(LOGITS)) / draws
    assert not got[want == 0].any()
    assert (np.abs(got - want) <= 4 * np.sqrt(want * (1 - want) / draws) + 1 / draws).all()


@pytest.mark.parametrize("settings", WIDE_CUTS, ids=str)
def test_a_large_vocabulary_keeps_the_tokens_that_transformers_keeps(settings, monkeypatch):
    logits, seen = torch.randn(9001, generator=torch.Generator().manual_seed(1)), []
    monkeypatch.setattr(reference, "_draw", lambda weights, *_: seen.append(weights[0]) or 0)
    draw([settings], "cpu", logits=logits)
    got = (seen[0] / seen[0].sum())[: len(logits)]
    np.testing.assert_allclose(got, expected(settings, logits), rtol=1e-4)


@pytest.mark.parametrize(
    ("machine", "vocab"),
    [("shim", 24), ("shim", 9001)]
    + [pytest.param("cuda", vocab, marks=pytest.mark.gpu) for vocab in (24, 9001, 262_208)],
)
def test_the_kernels_give_the_references_tokens(machine, vocab):
    """On flat, peaked and tied logits, of which some are masked or biased and some not finite."""
    rng, greedy = np.random.default_rng(0), {"temperature": 0}
    settings = [*SETTINGS, *WIDE_CUTS, greedy, greedy | {"repetition_penalty": 9}, {"top_k": 1}] * 8
    logits = rng.normal(size=(8, len(settings) // 8, vocab)).astype(np.float32)
    logits[1:4] *= 5
    logits[3:5] = logits[3:5].round()
    logits[2, :, HISTORY] += 20
    logits[7, ::3, 17], logits[7, 1::6, 5], logits[7, 4::6] = math.nan, math.inf, -math.inf
    logits = torch.from_numpy(logits).flatten(0, 1)
    rows = np.arange(0, 6 * len(settings) // 8, 3)
    allowed = np.packbits(rng.random((len(rows), vocab)) < 0.3, axis=1, bitorder="little")
    biases = Biases(rows.repeat(2) + 1, np.tile([2, 2], len(rows)), np.full(2 * len(rows), 3, "f"))
    want, got = (
        draw(settings, each, None, logits, (biases, Masks(rows, allowed)))
        for each in ("cpu", machine)
    )
    assert got.tolist() == want.tolist()
    assert np.count_nonzero(want == NOT_A_NUMBER) == 13


@pytest.mark.parametrize("machine", ["cpu", "shim", GPU])
def test_a_seed_draws_the_same_in_any_batch(machine):
    settings = [*SETTINGS, {"temperature": 0}] * 5
    alone = [draw([params], machine, [seed])[0] for seed, params in enumerate(settings)]
    assert draw(settings, machine).tolist() == alone
    assert alone[-1] == LOGITS.argmax()


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_a_captured_step_samples_as_the_host_would_have_it(tmp_path, monkeypatch, device):
    double.install(monkeypatch, device=device)
    if device == "cpu":
        double.memory.imitate_capture(monkeypatch)
    bundle = toy.bundle(tmp_path, host.TENSORRT)
    inside = Runtime.load(bundle)
    if device == "cpu":
        monkeypatch.setattr(sampling, "launcher_for", lambda device: None)
    outside = Runtime.load(bundle)
    Hooked(outside)  # which has no sampler
    settings = [
        {"top_p": 0.8, "logprobs": 2, "prompt_logprobs": 1, "max_tokens": 14},
        {"repetition_penalty": 0.3, "top_k": 5, "n": 2, "max_tokens": 12},
        {"frequency_penalty": 1, "logprobs": 0, "max_tokens": 3},
        {"logit_bias": {7: 3}, "max_tokens": 5},
    ]

    def run(runtime, **options):
        with Engine(runtime, **options) as engine:
            requests = [
                engine.submit([9, 4, seed], SamplingParams(seed=seed, **own))
                for seed, own in enumerate(settings)
            ]
            engine.step()
            handle = runtime.cache.add_sequence()
            runtime.step([handle], [[1, 2]])  # It replays the same graph, and samples nothing.
            runtime.cache.free(handle)
            list(engine.run())
        found = [completion for request in requests for completion in request.completions]
        scores = [f.logprob for c in found for f in (*c.prompt_logprobs, *c.logprobs)]
        return [c.token_ids for c in found], scores

    for options in ({"overlap": True}, {"speculate": 2}):
        tokens, scores = run(outside, **options)
        assert run(inside, **options) == (tokens, pytest.approx(scores, abs=1e-2))


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_a_step_samples_in_three_launches_of_its_graph_and_its_one_upload(device):
    counts = count_step({"top_p": 0.9, "top_k": 9, "repetition_penalty": 1.1}, device)
    assert counts == {"in the graph": 3, "other launches": 0, "uploads": 1}


def test_the_benchmark_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["", "--toy", "--out", str(out := tmp_path / "out.json")])
    main()
    assert len(json.loads(out.read_text())["cases"]) == 12


@pytest.mark.parametrize(("architecture", "vocab"), [(80, 32_000), (90, 151_936), (120, 262_208)])
def test_the_kernels_compile_without_spills(architecture, vocab):
    log = compile_source(source_for(vocab), architecture).log
    assert re.findall(r"(\d+) bytes (?:stack|spill)", log) == ["0"] * 9 and "warning" not in log


@pytest.mark.parametrize(
    "settings",
    [
        {"max_tokens": 0},
        {"max_tokens": 2.5},
        {"temperature": -1},
        {"temperature": math.nan},
        {"top_p": 1.1},
        {"top_k": "3"},
        {"repetition_penalty": 0},
        {"n": True},
        {"logprobs": 21},
        {"stop": [""]},
        {"stop_token_ids": ["x"]},
    ],
    ids=str,
)
def test_bad_settings_are_named(settings):
    with pytest.raises(RequestError, match=next(iter(settings))):
        SamplingParams(**settings)
