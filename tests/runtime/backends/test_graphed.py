from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from clikart_trt.backends.base import PackedBatch
from clikart_trt.backends.graphed import GraphedBackend
from clikart_trt.buckets import bucket_sizes, round_up
from clikart_trt.specs import Limits
from tests.support.double import memory


@pytest.mark.parametrize(
    ("most", "buckets"),
    [
        (1, [1]),
        (6, [1, 2, 4, 6]),
        (64, [1, 2, 4, 8, 16, 32, 64]),
        (200, [1, 2, 4, 8, 16, 32, 64, 128, 192, 200]),
    ],
)
def test_buckets(most, buckets):
    assert bucket_sizes(1, most) == buckets


def test_padding_never_costs_a_long_step_more_than_a_quarter():
    assert all(size <= round_up(size) < 1.25 * size for size in range(256, 9000))


def batch(counts, device="cpu"):
    starts = np.cumsum([0, *counts], dtype=np.int32)
    ids = torch.arange(1, starts[-1] + 1, dtype=torch.int32, device=device)
    indices = SimpleNamespace(host=SimpleNamespace(cu_seqlens_q=starts))
    return PackedBatch(ids, np.arange(starts[-1], dtype=np.int32) + 100, starts[1:] - 1, indices)


def backend(steps, device="cpu", before=lambda: None):
    """Its logits are each wanted token's id and position."""

    def run(step):
        steps.append(step)
        before()
        memory.submit(lambda: step.logits.copy_(pairs(step).index_select(0, step.logit_rows)))

    def pairs(step):
        return torch.stack([step.input_ids, step.position_ids], 1)

    limits = Limits(max_sequences=6, max_seq_len=200, max_tokens=100, max_rows=80)
    attention = SimpleNamespace(plan=lambda indices: None)
    return GraphedBackend(run, attention, limits=limits, vocab=2, device=device)


def test_every_step_is_padded_to_a_bucket():
    steps = []
    model = backend(steps)
    assert model.forward(batch([70, 2]))[0].tolist() == [[70, 169], [72, 171]]
    assert model.forward(batch([1, 1, 1]))[0].tolist() == [[1, 100], [2, 101], [3, 102]]
    assert steps[1].input_ids.tolist() == [1, 2, 3, 0]
    assert steps[1].position_ids.tolist() == [100, 101, 102, 0]
    model.forward(batch([2, 0]))
    model.forward(batch([1] * 4))
    assert [step.bucket for step in steps] == [(100, 64, 0), (4, 4, 1), (16, 16, 0), (4, 4, 1)]
    assert steps[3] is steps[1]
    assert all(
        tensor.storage_offset() * 4 % 256 == 0 for step in steps for tensor in step.tensors.values()
    )


def test_more_rows_than_the_head_takes_go_through_it_in_turns():
    steps, rows = [], np.arange(90, dtype=np.int32)[::-1]
    logits = backend(steps).forward(batch([90])._replace(logit_rows=rows))[0]
    assert logits.tolist() == [[row + 1, row + 100] for row in rows]
    assert [len(step.logits) for step in steps] == [80, 80]


def test_a_capture_that_fails_leaves_only_its_bucket_uncaptured(monkeypatch, caplog):
    memory.imitate_capture(monkeypatch)
    steps = []

    def before():
        if memory.capturing() and steps[-1].bucket.tokens == 2:
            raise RuntimeError("operation not permitted when stream is capturing")

    model = backend(steps, before=before)
    for size in (2, 1, 2, 1):
        assert model.forward(batch([1] * size))[0].tolist() == [[1, 100], [2, 101]][:size]
    assert [step.bucket.tokens for step in steps] == [2, 2, 1, 1, 2]
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "not permitted" in caplog.text


def test_two_threads_never_capture_at_once(monkeypatch):
    memory.imitate_capture(monkeypatch)
    events, second_began = [], Event()

    @contextmanager
    def capture(graph, **options):
        events.append("begin")
        if len(events) == 1:
            second_began.wait(0.5)
        second_began.set()
        yield
        events.append("end")

    monkeypatch.setattr(torch.cuda, "graph", capture)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda model: model.forward(batch([1])), [backend([]), backend([])]))
    assert events == ["begin", "end"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_replays_read_each_steps_inputs_while_the_host_runs_ahead(own_stream):
    steps, results = [], []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        model = backend(steps, "cuda")
        for turn in range(60):
            step = batch([1] * (turn % 6 + 1), "cuda" if turn % 2 else "cpu")
            step.positions[:] += turn
            results.append(model.forward(step)[0].clone())
    torch.cuda.synchronize()
    for turn, logits in enumerate(results):
        assert logits.tolist() == [[row + 1, row + 100 + turn] for row in range(turn % 6 + 1)]
    assert [step.bucket.tokens for step in steps] == [1, 1, 2, 2, 4, 4, 6, 6]
