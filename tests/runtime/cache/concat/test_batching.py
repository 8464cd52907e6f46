"""The concat runtime on a toy graph that takes every form of signature."""

import random
from dataclasses import replace

import pytest
import torch

from clikart_trt import Runtime
from clikart_trt.backends.concat import ConcatBackend
from clikart_trt.bundle.manifest import Manifest
from clikart_trt.bundle.signature import Input, Signature
from clikart_trt.cache import CacheError
from clikart_trt.cache.concat.cache import ConcatCache
from clikart_trt.specs import Limits, Profile

VOCAB, WINDOW, LONGEST = 12, 7, 40
LIMITS = Limits(max_sequences=4, max_seq_len=LONGEST, max_tokens=4 * LONGEST)
WIDE = Profile("prefill", {"batch": (1, 4, 4), "past": (0, 0, 47), "new": (1, 1, LONGEST)}, {})
EMBEDDING, PLACES = torch.randn(2, LONGEST, VOCAB, generator=torch.Generator().manual_seed(0))


def signature(*roles, batch="batch", new="new", static=False, capacity=None):
    length = "total" if static else "past"
    dims = {
        "ids": (batch, new),
        "positions": (batch, new),
        "mask": (batch, "total"),
        "pair_mask": (batch, 1, new, "total"),
        "past_length": (),
    }
    inputs = [Input(name=r, role=r, dtype="int64", dims=dims[r]) for r in ("ids", *roles)]
    inputs = [replace(t, dtype="bool") if t.role == "pair_mask" else t for t in inputs]
    kv = {"dtype": "float32", "layer": 0}
    inputs += [
        Input(name="k", role="key", dims=(batch, 1, VOCAB, length), present="k+", **kv),
        Input(name="v", role="value", dims=(batch, 1, length, VOCAB), present="v+", **kv),
    ]
    return Signature(inputs=tuple(inputs), logits="logits", vocab=VOCAB, capacity=capacity)


def attend(q, k, v, past, seen=True):
    """The window and ALiBi count columns, as exported graphs do."""
    behind = past + torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])
    scores = q @ k.mT / VOCAB - 0.3 * behind
    return scores.masked_fill(~((behind >= 0) & (behind < WINDOW) & seen), -1e9).softmax(-1) @ v


def expected_logits(tokens):
    x = (EMBEDDING[tokens] + PLACES[: len(tokens)])[None]
    return attend(x, x, -x, 0)[0]


class ToyGraph:
    def __init__(self, signature):
        self.signature, self.runs, self.broken = signature, [], False
        self.shapes = set()

    def run(self, tensors, dims, repeats):
        self.shapes.add((*dims.values(), repeats))
        sizes = {}
        for tensor in self.signature.inputs:
            for dim, size in zip(tensor.dims, tensors[tensor.name].shape, strict=True):
                assert size == (sizes.setdefault(dim, size) if isinstance(dim, str) else dim)
        for tensor in tensors.values():
            assert tensor.is_contiguous() and tensor.storage_offset() * tensor.itemsize % 256 == 0
        ids, k, v = tensors["ids"], tensors["k"][:, 0].mT, tensors["v"][:, 0]
        self.runs.append(tuple(ids.shape))
        past, new = int(tensors.get("past_length", k.shape[1])), ids.shape[1]
        positions = tensors.get("positions", (past + torch.arange(new)).clamp(max=LONGEST - 1))
        x = EMBEDDING[ids] + PLACES[positions]
        k, v = (torch.cat([t[:, :past], y, t[:, past + new :]], 1) for t, y in ((k, x), (v, -x)))
        seen = tensors["mask"][:, None] == 1 if "mask" in tensors else True
        seen = tensors["pair_mask"][:, 0] if "pair_mask" in tensors else seen
        for name, value in (("k+", k.mT[:, None]), ("v+", v[:, None])):
            assert tensors[name].shape == value.shape
            tensors[name].copy_(value * (torch.nan if self.broken else 1))
        if self.broken:
            raise RuntimeError("planted")
        tensors["logits"].copy_(attend(x, k, v, past, seen))


def toy_runtime(signature, profiles=(WIDE,), bucketed=False, **fields):
    manifest = Manifest(
        source="toy",
        fingerprint="",
        layout="concat",
        kv=(),
        limits=LIMITS,
        profiles=profiles,
        signature=signature,
        ops=(),
        artifacts={},
        **fields,
    )
    cache = ConcatCache(manifest, torch.float32, torch.device("cpu"), bucketed=bucketed)
    graph = ToyGraph(signature)
    for stack in cache._buffers._stacks:
        stack.memory.fill_(torch.nan)
    backend = ConcatBackend(graph.run, cache, signature, set())
    return Runtime(cache, backend, limits=LIMITS, vocab=VOCAB, backend_name="toy"), graph


PADDED = signature("mask", "positions")
FORMS = {
    "mask and positions": PADDED,
    "no mask": signature("positions"),
    "no positions": signature("mask"),
    "static": signature("pair_mask", "positions", "past_length", static=True),
    "static, fixed length": signature("mask", "past_length", static=True, capacity=48),
    "one token a run": signature("mask", "positions", new=1),
    "three tokens a run": signature("mask", "positions", new=3),
    "batch of one": signature("mask", "positions", batch=1),
    "batch of four": signature("mask", "positions", batch=4),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bucketed", [False, True])
def test_every_sequence_gets_the_logits_that_it_would_get_alone(form, bucketed):
    runtime, graph = toy_runtime(FORMS[form], bucketed=bucketed)
    cache, rng, tokens = runtime.cache, random.Random(0), {}
    for _ in range(150):
        while len(tokens) < 3 or (cache.free_sequences and rng.random() < 0.2):
            tokens[cache.add_sequence()] = []
        handles = rng.sample(list(tokens), rng.choice([1, 2, len(tokens), len(tokens)]))
        counts = [min(rng.choice([1] * 6 + [2, 3, 17]), LONGEST - len(tokens[h])) for h in handles]
        chunks = [rng.choices(range(VOCAB), k=count) for count in counts]
        if rng.random() < 0.1:
            graph.broken = True
            with pytest.raises(RuntimeError, match="planted"):
                runtime.step(handles, chunks)
            graph.broken = False
        logits = runtime.step(handles, chunks, logits="all")
        for handle, chunk, got in zip(handles, chunks, logits.split(counts), strict=True):
            tokens[handle] += chunk
            torch.testing.assert_close(got, expected_logits(tokens[handle])[-len(chunk) :])
            if len(tokens[handle]) == LONGEST or rng.random() < 0.03:
                cache.free(handle)
                del tokens[handle]
            elif rng.random() < 0.1:
                del tokens[handle][-rng.randint(1, 3) :]
                cache.truncate(handle, len(tokens[handle]))
        cache.check_integrity()


def profile(batch, past):
    return Profile("prefill", {"batch": (1, 1, batch), "past": (0, 0, past), "new": (1, 1, 9)}, {})


def started(runtime, lengths):
    handles = [runtime.cache.add_sequence() for _ in lengths]
    runtime.step(handles, [[1] * length for length in lengths])
    return handles


@pytest.mark.parametrize(
    ("form", "fields", "runs"),
    [
        (PADDED, {}, [(3, 1)]),
        (FORMS["no positions"], {}, [(1, 1), (2, 1)]),
        (PADDED, {"mixes_tokens": True}, [(1, 1)] * 3),
        (PADDED, {"profiles": (profile(4, 8), profile(1, 39))}, [(1, 1)] * 3),
        (PADDED, {"profiles": (profile(4, 8), profile(2, 39))}, [(1, 1), (2, 1)]),
    ],
)
def test_ragged_decodes_share_a_run_where_padding_and_the_profiles_allow(form, fields, runs):
    runtime, graph = toy_runtime(form, **fields)
    handles = started(runtime, [9, 4, 9])
    graph.runs.clear()
    runtime.step(handles, [[2]] * 3)
    assert sorted(graph.runs) == runs


def test_bucketed_decodes_keep_one_shape_while_the_past_grows():
    runtime, graph = toy_runtime(PADDED, bucketed=True)
    handles = started(runtime, [9, 4, 9])
    graph.shapes.clear()
    for _ in range(20):
        runtime.step(handles, [[2]] * 3)
    assert graph.shapes == {(4, 1, LONGEST - 1, True)}


def test_decodes_are_not_padded_out_to_a_prompt():
    runtime, graph = toy_runtime(PADDED)
    handles = started(runtime, [9, 4, 9])
    runtime.step([*handles, runtime.cache.add_sequence()], [[2], [2], [2], [3] * 30])
    assert graph.runs == [(3, 9), (1, 30), (3, 1)]


def test_a_repeated_batch_only_swaps_the_buffers(monkeypatch):
    runtime, _ = toy_runtime(PADDED)
    handles = started(runtime, [9, 4, 7])
    runtime.step(handles, [[2]] * 3)
    monkeypatch.setattr(runtime.cache._buffers, "_rebuild", None)
    (batch,), sides = runtime.cache._buffers.batches, []
    for order in (handles, handles[::-1], handles):
        runtime.step(order, [[2]] * 3)
        sides.append(batch.side)
    assert sides in ([0, 1, 0], [1, 0, 1])
    assert runtime.cache.stats().used_bytes == 3 * 13 * 2 * 2 * VOCAB * 4


def test_it_says_that_it_has_no_fork_or_prefix_reuse():
    runtime, _ = toy_runtime(PADDED)
    (handle,) = started(runtime, [33])
    assert runtime.cache.length(runtime.cache.add_sequence([1] * 34)) == 0
    with pytest.raises(CacheError, match=r"no fork, prefix reuse.*--layout paged"):
        runtime.cache.fork(handle)
