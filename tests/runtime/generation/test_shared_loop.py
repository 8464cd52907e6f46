"""Many callers on one runtime: threads, unread streams, failures and Ctrl-C."""

import asyncio
import gc
import itertools
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from clikart_trt import AsyncEngine, ClikartError, Engine
from clikart_trt.generation import StepError
from tests.support.generation import (
    Hooked,
    assert_all_freed,
    greedy,
    load,
    random_prompts,
    stepwise_greedy,
    wait_until,
)

BATCH = 8


def ids(deltas):
    return [token for delta in deltas for token in delta.token_ids]


def generated(runtime, prompt, params, **options):
    return runtime.generate(prompt, params, **options)[0].token_ids


def test_generation_and_step_take_the_one_path():
    runtime, prepared, ran = load(), [], []
    prepare = runtime.prepare
    runtime.prepare = lambda *step: prepared.append(prepare(*step)) or prepared[-1]
    Hooked(runtime, lambda batch: ran.append(batch.positions is prepared[-1].positions))
    assert generated(runtime, [5, 6], greedy(3)) == stepwise_greedy(runtime, [5, 6], 3)
    assert ran == [True] * 6
    assert [step.token_ids.tolist() for step in prepared[:3]] == [
        step.token_ids.tolist() for step in prepared[3:]
    ]


@pytest.mark.parametrize("blocks", [None, 9])
def test_callers_of_every_kind_share_steps_and_wait_their_turn(blocks):
    runtime, prompts, params = load(num_blocks=blocks), random_prompts(*range(3, 23)), greedy(30)
    want, widths = [stepwise_greedy(runtime, prompt, 30) for prompt in prompts], []
    Hooked(runtime, lambda batch: widths.append(len(batch.indices.cu_seqlens_k)))
    start = threading.Barrier(len(prompts))

    def by_engine(prompt):
        with Engine(runtime, overlap=True, max_step_tokens=16) as engine:
            engine.submit(prompt, params)
            return ids(engine.run())

    async def by_task(prompt):
        async with AsyncEngine(runtime) as engine:
            return (await engine.generate(prompt, params))[0].token_ids

    kinds = [
        by_engine,
        lambda prompt: asyncio.run(by_task(prompt)),
        lambda prompt: ids(runtime.stream(prompt, params)),
        lambda prompt: generated(runtime, prompt, params),
        lambda prompt: generated(runtime, prompt, params, speculate=3),
    ]

    def call(kind, prompt):
        start.wait()
        return kind(prompt)

    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(call, itertools.cycle(kinds), prompts)) == want
    assert max(widths) == BATCH if blocks is None else max(widths) > 1
    assert_all_freed(runtime)


def test_each_caller_keeps_its_own_speculation_beside_overlap():
    runtime, looping = load(), greedy(60, repetition_penalty=0.2)
    want = generated(runtime, [5, 6], looping)
    with Engine(runtime, overlap=True) as engine:
        (plain,) = engine.submit([5, 6], looping, stream=True).completions
        early = engine.step() + engine.step()
        assert generated(runtime, [5, 6], looping, speculate=4) == want
        assert 1 < len(plain.token_ids) < 40
        assert [delta.token_ids for delta in early + list(engine.run())] == [[t] for t in want]
    assert_all_freed(runtime)


@pytest.mark.parametrize("layout", ["paged", "concat"])
def test_unread_streams_give_way_and_can_be_read_later(layout):
    runtime, prompts, steps = load(layout=layout), random_prompts(*[4] * BATCH), []
    want = [completion.token_ids for completion in runtime.generate(prompts, greedy(120))]
    streams = [runtime.stream(prompt, greedy(120)) for prompt in prompts]
    firsts = [next(stream) for stream in streams]
    Hooked(runtime, steps.append)
    assert generated(runtime, prompts[0], greedy(3)) == want[0][:3]
    assert len(steps) < 40
    assert [ids([first, *rest]) for first, rest in zip(firsts, streams, strict=True)] == want
    assert_all_freed(runtime)


def test_nothing_runs_between_deltas_and_a_dropped_stream_frees_its_blocks():
    runtime, threads = load(), set()
    Hooked(runtime, lambda batch: threads.add(threading.current_thread()))
    closed, dropped = (runtime.stream([5, 6], greedy(99)) for _ in range(2))
    assert ids([next(closed), next(closed)]) == stepwise_greedy(runtime, [5, 6], 2)
    next(dropped)
    closed.close()
    assert runtime.cache.stats().sequences == 1
    del dropped
    assert_all_freed(runtime)
    assert threads == {threading.current_thread()}


def test_the_next_step_cancels_what_a_dropped_engine_left():
    runtime = load()
    engine = Engine(runtime)
    (left,) = engine.submit([5, 6], greedy(99)).completions
    engine.step()
    del engine
    runtime.generate([7], greedy(1))
    assert left.finish_reason == "cancelled"
    assert_all_freed(runtime)


def test_a_stream_may_be_collected_in_the_middle_of_a_step():
    runtime = load()
    want, held = stepwise_greedy(runtime, [7], 5), [runtime.stream([5, 6], greedy(99))]
    next(held[0])
    Hooked(runtime, lambda batch: held.clear())
    assert generated(runtime, [7], greedy(5)) == want
    assert_all_freed(runtime)


def test_a_dropped_runtime_is_freed_without_the_cycle_collector():
    runtime = load()
    stream = runtime.stream("Hello", greedy(99))
    next(stream), runtime.generate("Hi", greedy(2))
    Engine(runtime).submit("never run")
    alive = [weakref.ref(part) for part in (runtime, runtime.loop, runtime.cache)]
    gc.disable()
    try:
        del runtime, stream
        assert [part() for part in alive] == [None] * 3
    finally:
        gc.enable()


def test_one_callers_failure_or_interrupt_ends_only_its_own_requests():
    runtime = load()
    want = stepwise_greedy(runtime, [5, 6], 12)

    def interrupt(batch):
        raise KeyboardInterrupt

    with Engine(runtime, overlap=True) as engine, Engine(runtime, overlap=True) as other:
        engine.submit([5, 6], greedy())
        other.submit([7], salt=1.5)
        with pytest.raises(StepError, match="salt"):
            list(other.run())
        hook = Hooked(runtime, interrupt)
        with pytest.raises(KeyboardInterrupt):
            runtime.generate([8], greedy())
        hook.before = lambda batch: None
        assert ids(engine.run()) == want
    assert_all_freed(runtime)


def test_a_lost_device_ends_every_request_and_is_reported():
    runtime = load()

    def lost():
        raise RuntimeError("illegal address")

    with Engine(runtime) as engine:
        requests = [engine.submit([5], greedy()) for _ in range(BATCH + 1)]
        engine.step()
        runtime.exclusive = runtime.synchronize = lost
        assert [delta.request for delta in engine.step()] == requests
        assert "illegal address" in engine.status().lost
    assert_all_freed(runtime)


def test_generating_from_inside_a_step_is_refused_and_does_not_hang():
    runtime = load()
    Hooked(runtime, lambda batch: runtime.generate([5]))
    with pytest.raises(ClikartError, match="inside"):
        runtime.generate([6])


@contextmanager
def ctrl_c_at_line(count):
    """Raises a real SIGINT at the `count`th line of the package that the block runs."""
    lines = itertools.count(1)

    def trace(frame, event, argument):
        if "clikart_trt" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(lines) == count:
            signal.raise_signal(signal.SIGINT)
        return trace

    before, tracer = signal.signal(signal.SIGINT, signal.default_int_handler), sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(tracer)
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("call", ["generate", "stream", "engine"])
def test_ctrl_c_anywhere_leaves_the_cache_whole(call):
    runtime, (prompt,) = load(), random_prompts(31)
    want = stepwise_greedy(runtime, prompt, 2)
    for line in itertools.count(1, 29):
        engine = Engine(runtime, overlap=True)
        request = engine.submit(prompt, greedy(2))
        try:
            with ctrl_c_at_line(line):
                if call == "engine":
                    list(engine.run())
                else:
                    list(getattr(runtime, call)(prompt, greedy(2)))
            break
        except KeyboardInterrupt:
            list(engine.run())
        assert request.completions[0].token_ids == want
        assert_all_freed(runtime)
    assert line > 500


def test_ctrl_c_rolls_a_step_back():
    runtime, (prompt,), undone = load(), random_prompts(31), 0
    for line in itertools.count(1, 7):
        handle = runtime.cache.add_sequence()
        try:
            with ctrl_c_at_line(line):
                runtime.step([handle], [prompt])
            break
        except KeyboardInterrupt:
            assert runtime.cache.length(handle) in (0, 31)  # 31 if it came after the model had run
            undone += runtime.cache.length(handle) == 0
        runtime.cache.free(handle)
        assert_all_freed(runtime)
    assert undone > 20


def test_ctrl_c_reaches_a_caller_that_waits_for_another_threads_step():
    runtime, go, entered = load(), threading.Event(), threading.Event()
    want = stepwise_greedy(runtime, [5], 12)
    Hooked(runtime, lambda batch: (entered.set(), go.wait(30)))
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(generated, runtime, [5], greedy())
            wait_until(entered.is_set)
            threading.Timer(
                0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGALRM)
            ).start()
            with pytest.raises(KeyboardInterrupt):
                runtime.generate([6], greedy())
            assert not other.done()
            go.set()
            assert other.result() == want
        assert signal.getsignal(signal.SIGALRM) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGALRM, before)
    assert_all_freed(runtime)
