"""The sampler against transformers' logits processors."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import generation

from clikart_trt import SamplingParams
from clikart_trt.generation import RequestError
from clikart_trt.generation.sampling import Sampler

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LOGITS = torch.randn(24, generator=torch.Generator().manual_seed(0)) * 2
PROMPT, OUTPUT = [3, 20, 20, 7], [1, 1, 1, 20, 13]
HISTORY = np.array(PROMPT + OUTPUT, np.int32)


def draw(settings, device, seeds=None):
    """One token for each of `settings`, all in one batch."""
    sampler = Sampler(len(settings), 16, torch.device(device))
    entries = np.arange(len(settings))
    for entry, params in enumerate(settings):
        seed = seeds[entry] if seeds else entry
        params = params.with_defaults({})
        sampler.configure(entry, SimpleNamespace(params=params, prompt=PROMPT, seed=seed), 0)
        sampler.write(entry, 0, HISTORY)
    logits = LOGITS.repeat(len(entries), 1).to(device)
    return sampler.sample(logits, entries, np.full(len(entries), len(HISTORY))).wait()


def expected(params):
    ids = torch.from_numpy(HISTORY).long()[None]
    scores = generation.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(
        ids, LOGITS[None]
    )
    counts = torch.bincount(torch.tensor(OUTPUT), minlength=len(LOGITS))
    scores = scores - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
    for processor in (
        generation.TemperatureLogitsWarper(params.temperature),
        generation.TopKLogitsWarper(params.top_k or len(LOGITS)),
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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_draws_follow_the_distribution(settings, device):
    params, draws = SamplingParams(**settings), 3000
    want = expected(params.with_defaults({}))
    got = np.bincount(draw([params] * draws, device), minlength=len(LOGITS)) / draws
    assert not got[want == 0].any()
    assert (np.abs(got - want) <= 4 * np.sqrt(want * (1 - want) / draws) + 1 / draws).all()


@pytest.mark.parametrize("device", DEVICES)
def test_a_seed_draws_the_same_in_any_batch(device):
    settings = [SamplingParams(**s) for s in [*SETTINGS, {"temperature": 0}] * 5]
    alone = [draw([params], device, [seed])[0] for seed, params in enumerate(settings)]
    assert draw(settings, device).tolist() == alone
    assert alone[-1] == LOGITS.argmax()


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
