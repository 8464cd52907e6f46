"""Mixed requests against a pool too small for them, with every way of ending early.

CLIKART_SOAK_REQUESTS=5000 runs it at full size.
"""

import asyncio
import gc
import logging
import os
import random
from collections import Counter
from functools import partial

import openai
import psutil
import pytest

from clikart_trt import AsyncEngine, SamplingParams
from tests.support.generation import (
    Hooked,
    assert_all_freed,
    load,
    openai_client,
    random_prompts,
    serving,
    wait_until,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's /v1/completions

REQUESTS = int(os.environ.get("CLIKART_SOAK_REQUESTS", "240"))
ROUNDS, CLIENTS = 4, 24


def make_cases(rng):
    """Prompts and settings, each with the answer that it gets alone from a roomy cache."""
    roomy, openings, cases = load("gemma2", prefix_reuse=False), random_prompts(1, 35, 70), []
    for seed in range(60):
        prompt = rng.choice(openings) + random_prompts(rng.randint(1, 60), seed=seed + 1)[0]
        settings = {"max_tokens": rng.randint(1, 48), "seed": seed} | rng.choice(
            [
                {"temperature": 0},
                {"temperature": 0, "repetition_penalty": 0.3},
                {"top_p": 0.9, "n": 3},
                {"top_k": 10, "frequency_penalty": 0.5, "logprobs": 1},
                {"min_p": 0.05, "stop": list("aeiou")},
                {"regex": "([ab]{2},){4,9}", "n": 2},
                {"json_schema": {"type": "array", "items": {"type": "boolean"}, "minItems": 3}},
                {"prompt_logprobs": 1, "min_tokens": 1},
            ]
        )
        answers = roomy.generate(prompt, SamplingParams(**settings))
        for ours, theirs in (("regex", "guided_regex"), ("json_schema", "guided_json")):
            settings[theirs] = settings.pop(ours, None)
        cases.append((prompt, settings, [(c.text, c.token_ids) for c in answers]))
    return cases


async def one_request(client, case, rng, unread):
    prompt, settings, want = case
    ways = {"whole": 4, "stream": 4, "cancel": 1, "disconnect": 1, "stall": 0.5, "oversize": 0.5}
    (way,) = rng.choices(list(ways), list(ways.values()))
    if way == "oversize":
        with pytest.raises(openai.BadRequestError, match="over 256 tokens"):
            await client.completions.create(model="tiny", prompt="1 " * 100_000)
        return "refused"
    call = client.completions.create(
        model="tiny",
        prompt=prompt,
        stream=way in ("stream", "disconnect", "stall"),
        extra_body=settings | {"return_token_ids": True},
    )
    try:
        reply = await asyncio.wait_for(call, rng.uniform(0, 0.2) if way == "cancel" else None)
        if way == "disconnect":
            await reply.close()
            return "disconnected"
        if way == "stall":
            unread.append(reply)
            return "stalled"
        got = [("", [])] * len(want)
        for chunk in [chunk async for chunk in reply] if way == "stream" else [reply]:
            for choice in chunk.choices:
                text, ids = got[choice.index]
                got[choice.index] = (text + choice.text, ids + choice.token_ids)
    except TimeoutError:
        return "cancelled"
    except openai.APIError as error:
        assert "A step failed: injected" in error.message
        return "failed"
    assert got == want
    return "right"


async def one_round(port, cases, rng):
    places, unread = asyncio.Semaphore(CLIENTS), []

    async def when_free(client):
        async with places:
            return await one_request(client, rng.choice(cases), rng, unread)

    async with openai_client(port, kind="AsyncOpenAI") as client:
        return await asyncio.gather(*(when_free(client) for _ in range(REQUESTS // ROUNDS)))


@pytest.mark.parametrize("mode", ["overlap", "speculate"])
def test_every_request_ends_well_and_nothing_leaks(mode, monkeypatch):
    # pytest would keep each logged failure, with its frames.
    monkeypatch.setattr(logging.getLogger("clikart_trt.generation.loop"), "disabled", True)
    rng, runtime = random.Random(0), load("gemma2", num_blocks=16)
    cases, outcomes, memory, objects, steps = make_cases(rng), Counter(), [], [], Counter()

    def sometimes_fail(batch):
        steps["all"] += 1
        if steps["all"] % 200 == 0:
            raise RuntimeError("injected")

    Hooked(runtime, sometimes_fail)
    monkeypatch.setattr(
        "clikart_trt.server.service.AsyncEngine", partial(AsyncEngine, overlap=True)
    )
    with serving(runtime, speculate=3 * (mode == "speculate"), max_step_tokens=48) as (
        port,
        service,
    ):
        engine = service.engine
        for _ in range(ROUNDS):
            outcomes.update(asyncio.run(one_round(port, cases, rng)))
            wait_until(lambda: not engine.pending and not any(engine.status()[:2]))
            gc.collect()
            memory.append(psutil.Process().memory_info().rss >> 20)
            objects.append(len(gc.get_objects()))
    print(mode, outcomes, engine.counters, memory, objects)
    assert_all_freed(runtime)
    assert set(outcomes) == {"right", "cancelled", "disconnected", "failed", "stalled", "refused"}
    assert outcomes["right"] > REQUESTS / 2
    assert engine.counters.preemptions > 0
    assert memory[-1] - memory[1] < 32
    assert objects[-1] - objects[1] < 1000
