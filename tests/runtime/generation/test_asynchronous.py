import asyncio
import time

import pytest

from clikart_trt import AsyncEngine
from clikart_trt.generation import OverloadedError, StepError
from tests.support.generation import Hooked, assert_all_freed, greedy, load, wait_until


def test_concurrent_tasks_share_steps_and_get_their_own_answers():
    runtime, prompts = load(), [f"prompt {i}" * i for i in range(1, 13)]

    async def streamed(engine, prompt):
        return "".join([delta.text async for delta in engine.stream(prompt, greedy(40))])

    async def main():
        async with AsyncEngine(runtime) as engine:
            texts = await asyncio.gather(*(streamed(engine, prompt) for prompt in prompts))
            assert engine.counters.steps < 12 * 40 / 2
            assert (await engine.generate(prompts[0], greedy(40)))[0].text == texts[0]
            return texts

    assert asyncio.run(main()) == [c.text for c in runtime.generate(prompts, greedy(40))]


def test_a_cancelled_task_frees_its_blocks():
    runtime = load()
    Hooked(runtime, lambda batch: time.sleep(0.02))

    async def main():
        async with AsyncEngine(runtime) as engine:
            task = asyncio.create_task(engine.generate("Hello", greedy(250)))
            await asyncio.to_thread(wait_until, lambda: engine.counters.steps)
            task.cancel()
            await asyncio.to_thread(wait_until, lambda: not engine.status().running_sequences)
            assert (engine.pending, engine.counters.steps < 250) == (0, True)

    asyncio.run(main())
    assert_all_freed(runtime)


def test_errors_reach_their_task_and_no_task_waits_for_a_stopped_engine():
    runtime = load()
    hook = Hooked(runtime, lambda batch: 1 / 0)

    async def main():
        async with AsyncEngine(runtime) as engine:
            with pytest.raises(StepError, match="division"):
                await engine.generate("Hello")
            hook.before = lambda batch: time.sleep(0.02)
            task = asyncio.create_task(engine.generate("Hello", greedy(250)))
            await asyncio.to_thread(wait_until, lambda: engine.counters.steps)
        for late in (task, engine.generate("Hello")):
            with pytest.raises(OverloadedError, match=r"stopped|not running"):
                await late

    asyncio.run(main())
    assert_all_freed(runtime)
