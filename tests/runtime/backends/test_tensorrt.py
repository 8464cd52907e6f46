"""Both TensorRT backends on the toy model: on the double, and on the real thing where it runs."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from clikart_plugins.cuda import diskcache
from clikart_plugins.ops.attention.reference import ReferenceAttention
from clikart_trt import ClikartError, KVSpecOptions, Runtime, SamplingParams, loading
from clikart_trt.backends import host
from clikart_trt.backends.tensorrt.engines import TrtEngine
from clikart_trt.bundle import Bundle
from tests.shim import ShimAttention
from tests.support import double, toy
from tests.support.double import memory
from tests.support.double import runtime as double_runtime

FORMS = [
    pytest.param(host.TENSORRT, False, id="plugin"),
    pytest.param(host.TENSORRT, True, id="piecewise"),
    pytest.param(host.RTX, True, id="rtx"),
]
REAL_FORMS = [
    pytest.param(host.TENSORRT, False, id="plugin", marks=pytest.mark.tensorrt),
    pytest.param(host.TENSORRT, True, id="piecewise", marks=pytest.mark.tensorrt),
    pytest.param(host.RTX, True, id="rtx", marks=pytest.mark.rtx),
]
# New tokens by step, for each of five sequences. They cross blocks and the window, change buckets
# and come back to each, and put a prefill between a bucket's capture and its replay.
STEPS = [
    *[(21, 5, 1, 0, 0), (1, 1, 1, 0, 0), (1, 1, 1, 0, 0), (1, 17, 0, 3, 0), (1, 1, 1, 1, 0)],
    *[(1, 1, 1, 1, 1), (0, 0, 1, 0, 0), (14, 1, 1, 1, 2), (1, 1, 1, 1, 1), (1, 0, 0, 0, 0)],
    (1, 1, 0, 1, 0),
]
# Rounding q, k and v to 16 bits moves these logits, which have a spread of about 1, by a third of
# this. One wrong key or position moves them by over 0.1.
TOLERANCE = {"float16": 0.01, "bfloat16": 0.06}
TOKENS = np.random.default_rng(1).integers(toy.VOCAB, size=(5, 48)).tolist()


def assert_steps_are_right(runtime, dtype="float16"):
    expected = [toy.expected_logits(tokens) for tokens in TOKENS]
    handles = [runtime.cache.add_sequence() for _ in TOKENS]
    done = [0] * len(TOKENS)
    for index, counts in enumerate(STEPS):
        active = [row for row, count in enumerate(counts) if count][:: (-1) ** index]
        chunks = [TOKENS[row][done[row] : done[row] + counts[row]] for row in active]
        logits = runtime.step([handles[row] for row in active], chunks)
        done = np.add(done, counts).tolist()
        wanted = torch.stack([expected[row][done[row] - 1] for row in active])
        torch.testing.assert_close(logits.cpu(), wanted, atol=TOLERANCE[dtype], rtol=0)
    for handle in handles:
        runtime.cache.free(handle)


def captured(runtime):
    return {bucket: graph for bucket, graph in runtime.backend.graphs.graphs.items() if graph}


def load(tmp_path, backend=host.TENSORRT, **options):
    return Runtime.load(toy.bundle(tmp_path, backend, **options))


@pytest.mark.usefixtures("on_double")
class TestOnTheDouble:
    @pytest.mark.parametrize("layout", ["paged", "continuous"])
    @pytest.mark.parametrize(("backend", "piecewise"), FORMS)
    def test_mixed_steps_give_the_uncached_logits(self, tmp_path, backend, piecewise, layout):
        runtime = load(tmp_path, backend, piecewise=piecewise, layout=layout)
        assert runtime.backend_name == backend
        assert_steps_are_right(runtime)

    @pytest.mark.parametrize(("backend", "piecewise"), FORMS)
    def test_replayed_buckets_give_them_too(self, tmp_path, monkeypatch, backend, piecewise):
        memory.imitate_capture(monkeypatch)
        runtime = load(tmp_path, backend, piecewise=piecewise)
        assert_steps_are_right(runtime)
        replays = {(b.tokens, b.decode): g.replays for b, g in captured(runtime).items()}
        assert replays == {(1, True): 1, (4, True): 3, (6, True): 1, (32, False): 2}

    @pytest.mark.parametrize(("backend", "piecewise"), FORMS)
    def test_after_a_warm_up_every_step_replays(self, tmp_path, monkeypatch, backend, piecewise):
        memory.imitate_capture(monkeypatch)
        runtime = load(tmp_path, backend, piecewise=piecewise)
        runtime.warm_up()
        stats = runtime.cache.stats()
        assert (stats.sequences, stats.used_bytes, stats.cached_bytes) == (0, 0, 0)
        monkeypatch.setattr(double_runtime.IExecutionContext, "execute_async_v3", None)
        assert_steps_are_right(runtime)

    def test_a_capture_binds_no_new_address(self, tmp_path, monkeypatch):
        memory.imitate_capture(monkeypatch)
        real, moved = double_runtime.IExecutionContext.set_tensor_address, []

        def set_tensor_address(context, name, address):
            moved.extend([name] * memory.capturing())
            return real(context, name, address)

        monkeypatch.setattr(
            double_runtime.IExecutionContext, "set_tensor_address", set_tensor_address
        )
        runtime = load(tmp_path, host.RTX)
        assert_steps_are_right(runtime)
        assert (len(captured(runtime)), moved) == (4, [])

    def test_the_cache_is_sized_after_the_largest_step_has_run(self, tmp_path, monkeypatch):
        events, real = [], loading.PackedEngines._run

        def run(engines, step):
            events.append(step.bucket.tokens)
            real(engines, step)

        monkeypatch.setattr(loading.PackedEngines, "_run", run)
        monkeypatch.setattr(
            "clikart_trt.cache.device.memory._free_memory",
            lambda device: events.append("measured") or 100_000,
        )
        runtime = load(tmp_path)
        assert events == [100, 6, "measured"]
        assert 40_000 < runtime.cache.capacity_bytes <= 50_000

    def test_graphs_can_be_turned_off(self, tmp_path, monkeypatch):
        memory.imitate_capture(monkeypatch)
        bundle = toy.bundle(tmp_path, host.TENSORRT)
        runtime = Runtime.load(bundle, cuda_graphs=False)
        assert_steps_are_right(runtime)
        assert not captured(runtime)

    def test_rtx_runs_uncaptured_what_it_cannot_capture(self, tmp_path, monkeypatch):
        memory.imitate_capture(monkeypatch)
        context = double_runtime.RtxIExecutionContext
        monkeypatch.setattr(context, "is_stream_capturable", lambda self, stream: False)
        runtime = load(tmp_path, host.RTX)
        assert_steps_are_right(runtime)
        assert not captured(runtime)

    def test_bfloat16(self, tmp_path):
        assert_steps_are_right(load(tmp_path, dtype="bfloat16"), "bfloat16")

    @pytest.mark.parametrize(("backend", "piecewise"), FORMS)
    def test_logits_for_more_tokens_than_the_head_takes(
        self, tmp_path, monkeypatch, backend, piecewise
    ):
        memory.imitate_capture(monkeypatch)
        monkeypatch.setattr("clikart_trt.specs.HEAD_ROWS", 20)
        runtime = load(tmp_path, backend, piecewise=piecewise)
        assert runtime.bundle.manifest.profiles[0].dims["rows"][2] == 20
        for first in (0, 2):  # captured, and then replayed
            handles = [runtime.cache.add_sequence() for _ in range(2)]
            chunks = [TOKENS[first], TOKENS[first + 1][:30]]
            wanted = torch.cat([toy.expected_logits(chunk) for chunk in chunks])
            logits = runtime.step(handles, chunks, logits="all")
            torch.testing.assert_close(logits, wanted, atol=TOLERANCE["float16"], rtol=0)

    def test_each_step_takes_the_narrowest_profile(self, tmp_path, monkeypatch):
        made, real = [], TrtEngine.context

        def context(engine, profile, **options):
            made.append(profile)
            return real(engine, profile, **options)

        monkeypatch.setattr(TrtEngine, "context", context)
        runtime = load(tmp_path, kv=(toy.KV, KVSpecOptions(2, 8)))
        assert_steps_are_right(runtime)
        # The wide prefill and decode profiles are 0 and 1. Only bucket 1 fits the narrow ones.
        assert made == [0, 1, 0, 1, 3]

    def test_a_prefill_only_engine_runs_single_tokens(self, tmp_path):
        runtime = load(tmp_path, kv=(KVSpecOptions(2),))
        logits = runtime.step([runtime.cache.add_sequence()], [[7]])
        torch.testing.assert_close(logits, toy.expected_logits([7]), atol=0.01, rtol=0)

    def test_generation(self, tmp_path, monkeypatch):
        memory.imitate_capture(monkeypatch)
        assert_generates(load(tmp_path))

    def test_two_runtimes_keep_their_own_caches(self, tmp_path):
        bundle = toy.bundle(tmp_path, host.TENSORRT)
        runtimes = [Runtime.load(bundle) for _ in range(2)]
        handles = [runtime.cache.add_sequence() for runtime in runtimes]
        for start, stop in ((0, 9), (9, 10)):
            for runtime, handle, tokens in zip(runtimes, handles, TOKENS, strict=False):
                logits = runtime.step([handle], [tokens[start:stop]])
                wanted = toy.expected_logits(tokens[:stop])[-1:]
                torch.testing.assert_close(logits, wanted, atol=0.01, rtol=0)

    @pytest.mark.parametrize("error", [ClikartError("the launch failed"), KeyboardInterrupt()])
    def test_an_error_in_the_plugin_reaches_the_caller(self, tmp_path, monkeypatch, error):
        def enqueue(*arguments):
            raise error

        runtime = load(tmp_path)
        handle = runtime.cache.add_sequence()
        with monkeypatch.context() as patch, pytest.raises(type(error)) as raised:
            patch.setattr(ShimAttention, "enqueue", enqueue)
            runtime.step([handle], [[1, 2, 3]])
        assert raised.value is error
        assert runtime.cache.length(handle) == 0
        assert_steps_are_right(runtime)

    def test_a_plugin_that_never_ran_is_an_error(self, tmp_path, monkeypatch):
        runtime = load(tmp_path)
        monkeypatch.setattr(double_runtime.IExecutionContext, "_run", lambda *arguments: True)
        with pytest.raises(ClikartError, match="ran 0 plugins, but the bundle has 2"):
            runtime.step([runtime.cache.add_sequence()], [[1, 2]])

    def test_an_engine_for_other_attention_is_refused(self, tmp_path):
        bundle = toy.bundle(tmp_path, host.TENSORRT)
        layers = (toy.LAYERS[0], replace(toy.LAYERS[1], scale=0.3))
        edited = Bundle(bundle.path, replace(bundle.manifest, ops=layers))
        with pytest.raises(ClikartError, match="Layer 1 of the engine is not the KVCacheAttention"):
            Runtime.load(edited)

    def test_only_pieces_take_another_attention(self, tmp_path):
        with pytest.raises(ClikartError, match=r"cannot use ReferenceAttention.*--piecewise"):
            Runtime.load(toy.bundle(tmp_path, host.TENSORRT), attention=ReferenceAttention)
        pieces = toy.bundle(tmp_path, host.TENSORRT, piecewise=True)
        assert_steps_are_right(Runtime.load(pieces, attention=ReferenceAttention))

    def test_leaked_plugins_do_not_keep_the_cache(self, tmp_path):
        runtime = load(tmp_path)
        runtime.step([runtime.cache.add_sequence()], [[1, 2]])
        leaked = runtime.backend._run.__self__._engines["tensorrt/model.plan"]._plan._plugins
        pool = weakref.ref(runtime.cache.pools[0].keys)
        del runtime
        gc.collect()
        assert pool() is None
        assert len(leaked) == len(toy.LAYERS)

    def test_rtx_keeps_its_compiled_kernels_for_the_next_load(self, tmp_path, monkeypatch):
        gc.collect()
        monkeypatch.setenv("CLIKART_CACHE_DIR", str(tmp_path / "cache"))
        name = f"rtx-kernels-{double.VERSION}-{double.GPU}-toy"
        for length in (3, 20):
            runtime = load(tmp_path, host.RTX)
            runtime.step([runtime.cache.add_sequence()], [TOKENS[0][:length]])
            del runtime
            gc.collect()
        assert b"(16,)" in diskcache.read(name)
        assert b"(32,)" in diskcache.read(name)


def assert_generates(runtime):
    prompts = [TOKENS[0][:19], TOKENS[1][:3], TOKENS[2][:8]]
    params = [SamplingParams(max_tokens=count, temperature=0) for count in (8, 3, 6)]
    for prompt, completion in zip(prompts, runtime.generate(prompts, params), strict=True):
        logits = toy.expected_logits([*prompt, *completion.token_ids])[len(prompt) - 1 : -1]
        chosen = logits[range(len(logits)), list(completion.token_ids)]
        assert (logits.amax(1) - chosen).max() < TOLERANCE["float16"]


def test_the_double_needs_no_tensorrt_package(tmp_path, monkeypatch):
    double.install(monkeypatch, real_plugin_classes=False)
    assert_steps_are_right(load(tmp_path))


def assert_runs_with_graphs(bundle, dtype):
    runtime = Runtime.load(bundle)
    assert_steps_are_right(runtime, dtype)
    assert {bucket.tokens for bucket in captured(runtime)} == {1, 4, 6, 32}
    if dtype == "float16":
        assert_generates(runtime)
    assert_steps_are_right(Runtime.load(bundle, cuda_graphs=False), dtype)


GPU_CASES = pytest.mark.parametrize(
    ("layout", "dtype"), [("paged", "float16"), ("continuous", "bfloat16")]
)


@pytest.mark.gpu
@GPU_CASES
@pytest.mark.parametrize(("backend", "piecewise"), FORMS)
def test_the_double_with_real_kernels_and_graphs(
    tmp_path, monkeypatch, backend, piecewise, layout, dtype
):
    double.install(monkeypatch, device="cuda")
    bundle = toy.bundle(tmp_path, backend, piecewise=piecewise, layout=layout, dtype=dtype)
    assert_runs_with_graphs(bundle, dtype)


@pytest.mark.gpu
@GPU_CASES
@pytest.mark.parametrize(("backend", "piecewise"), REAL_FORMS)
def test_real_tensorrt(tmp_path, backend, piecewise, layout, dtype):
    if obstacle := host.obstacle(backend):
        pytest.skip(obstacle)
    bundle = toy.bundle(tmp_path, backend, piecewise=piecewise, layout=layout, dtype=dtype)
    assert_runs_with_graphs(bundle, dtype)
