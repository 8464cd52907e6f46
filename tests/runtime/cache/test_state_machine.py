"""Every operation in any order, on small pools with mixed layers.

`python -m tests.runtime.cache.test_state_machine 1000000` runs that many operations.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import torch
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from clikart_trt.cache import CacheError, CacheFullError, KVCache, LayerSpec, RecurrentSpec
from clikart_trt.cache.device import step_buffer
from clikart_trt.cache.host import arena
from tests.support.cache_model import ToyModel

MAX_SEQUENCES, MAX_LENGTH = 5, 30
LAYERS = st.lists(
    st.builds(
        LayerSpec,
        kv_heads=st.sampled_from([1, 2]),
        head_dim=st.sampled_from([4, 6]),
        layout=st.sampled_from(["paged", "paged", "paged", "continuous"]),
        window=st.sampled_from([None, 5, None, 8, 2, 1]),
    )
    | st.builds(RecurrentSpec, st.sampled_from([(3,), (2, 9), (4, 5, 3)])),
    min_size=1,
    max_size=4,
)
DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn])
# Few texts that start alike, so that prefixes hit and then part.
TEXTS = [[0] * same + [text] * (MAX_LENGTH - same) for text, same in enumerate([0, 4, 9, 17])]
TEXT = st.sampled_from(TEXTS)
PICK = st.integers(0, 59)
SALT = st.sampled_from([None, None, None, "tenant"])

EFFECTS = ("prefix hits", "state hits", "state rewound", "evictions")
seen = Counter()


def any_sequence(machine):
    return bool(machine.model.tokens)


class CacheMachine(RuleBasedStateMachine):
    folder = None
    model = None

    @initialize(
        layers=LAYERS,
        dtype=DTYPES,
        block_size=st.sampled_from([4, 2, 3, 1]),
        room=st.sampled_from([45, 30, 70, 150]),
        uploads=st.booleans(),
    )
    def make(self, layers, dtype, block_size, room, uploads):
        token_bytes = sum(spec.values_per_token * dtype.itemsize for spec in layers)
        states = [spec.slot_bytes for spec in layers if isinstance(spec, RecurrentSpec)]
        self.recurrent = bool(states)
        slots = any(spec.layout == "continuous" for spec in layers)
        # With `uploads` the indices reach their tensors as they would reach a GPU.
        with mock.patch.object(step_buffer, "shares_host_memory", lambda _: not uploads):
            self.cache = KVCache(
                layers,
                max_sequences=MAX_SEQUENCES,
                max_seq_len=MAX_LENGTH,
                block_size=block_size,
                memory_bytes=token_bytes * (room + (MAX_LENGTH if slots else block_size))
                + sum(states) * (room // 8),
                dtype=dtype,
                kv_amax=[(2.0 + i, 9.0) for i in range(len(layers) - len(states))],
            )
        self.cache.turn_ends = [2]
        self.model = ToyModel(self.cache)
        self.unfinished = None
        self.saved = None
        self.add(TEXTS[0], 11, None, prefill=True)

    def pick(self, number):
        return list(self.model.tokens)[number % len(self.model.tokens)]

    def touch(self, handle):
        """Building on a sequence commits the step that it is in."""
        if self.unfinished and handle in self.unfinished[0]:
            self.unfinished = None

    @contextmanager
    def may_refuse(self, name, error=CacheFullError):
        before = self.cache.stats()
        try:
            yield
            seen[name] += 1
        except error:
            assert self.cache.stats() == before
            seen[f"{name} refused"] += 1

    @rule(text=TEXT, length=st.integers(0, MAX_LENGTH), salt=SALT, prefill=st.booleans())
    def add(self, text, length, salt, prefill):
        if not self.cache.free_sequences and prefill:
            self.free(length)
        handle = None
        with self.may_refuse("add"):
            handle = self.model.add(text[:length], salt)
            assert self.cache.length(handle) < max(length, 1)
            seen["prefix hits"] += self.cache.length(handle) > 0
            seen["state hits"] += self.recurrent and self.cache.length(handle) > 0
        if prefill and handle is not None:
            self.run([handle], [text[self.cache.length(handle) : length]], "early")

    def run(self, handles, chunks, ids, fail=False):
        fits = self.cache.fits(handles, [len(chunk) for chunk in chunks])
        before = [self.cache.length(handle) for handle in handles]
        ran = False
        with self.may_refuse("step"):
            self.model.step(handles, chunks, with_ids=ids == "early", fail=fail)
            late = [token for chunk in chunks for token in chunk] if ids == "late" else None
            self.unfinished, ran = (dict(zip(handles, before, strict=True)), late), True
        assert ran == fits
        if not ran and len(self.model.tokens) > 2:
            self.free(sum(before))  # As a scheduler would, or the pool stays full to the end.
        return ran

    def chunks(self, work, text):
        counts = {self.pick(number): count for number, count in work}
        handles = [handle for handle in counts if not self.cache.is_offloaded(handle)]
        return handles, [text[self.cache.length(h) :][: counts[h]] for h in handles]

    WORK = st.lists(
        st.tuples(PICK, st.sampled_from([1, 1, 1, 2, 5, 11, 0])), min_size=1, max_size=5
    )

    @precondition(any_sequence)
    @rule(work=WORK, text=TEXT, ids=st.sampled_from(["early"] * 4 + ["late", "never"]))
    def step(self, work, text, ids):
        handles, chunks = self.chunks(work, text)
        if handles:
            self.run(handles, chunks, ids)

    @precondition(any_sequence)
    @rule(text=TEXT, steps=st.integers(1, 4))
    def decode_all(self, text, steps):
        for _ in range(steps):
            handles, chunks = self.chunks([(i, 1) for i in range(len(self.model.tokens))], text)
            if handles:
                self.run(handles, chunks, "early")

    @precondition(any_sequence)
    @rule(work=WORK, text=TEXT, abandon=st.booleans())
    def failed_step(self, work, text, abandon):
        handles, chunks = self.chunks(work, text)
        if handles and self.run(handles, chunks, "early", fail=True):
            if abandon:
                self.model.free(handles[0])
            self.rollback()

    @precondition(lambda machine: machine.unfinished)
    @rule()
    def commit(self):
        self.cache.commit(self.unfinished[1])
        self.unfinished = None
        seen["commit"] += 1

    @precondition(lambda machine: machine.unfinished)
    @rule()
    def rollback(self):
        self.cache.rollback()
        for handle, length in self.unfinished[0].items():
            if handle in self.model.tokens:
                del self.model.tokens[handle][length:]
        self.unfinished = None
        seen["rollback"] += 1

    @precondition(any_sequence)
    @rule(number=PICK)
    def fork(self, number):
        handle = self.pick(number)
        with self.may_refuse("fork"):
            self.model.fork(handle)
            self.touch(handle)

    @precondition(any_sequence)
    @rule(number=PICK, drop=st.sampled_from([1, 2, 3, 7, 0, MAX_LENGTH]), ask=st.booleans())
    def truncate(self, number, drop, ask):
        handle = self.pick(number)
        length = max(0, self.cache.length(handle) - drop)
        step_start = self.unfinished[0].get(handle, MAX_LENGTH) if self.unfinished else MAX_LENGTH
        windowed = any(spec.window for spec in self.cache.layers)
        point = self.cache.rewind_point(handle, length)
        assert (step_start if step_start <= length < MAX_LENGTH else 0) <= point <= length
        length = point if ask else length
        seen["state rewound"] += self.recurrent and 0 < point == length < self.cache.length(handle)
        refusable = point < length or (windowed and 0 < length < step_start)
        with self.may_refuse("truncate", CacheError if refusable else ()):
            self.model.truncate(handle, length)
            self.touch(handle)

    @precondition(any_sequence)
    @rule(number=PICK)
    def free(self, number):
        self.model.free(self.pick(number))
        seen["free"] += 1

    @precondition(any_sequence)
    @rule(number=PICK, back=st.booleans())
    def offload_and_restore(self, number, back):
        handle = self.pick(number)
        if not self.cache.is_offloaded(handle):
            self.cache.offload(handle)
            self.touch(handle)
            seen["offload"] += 1
            if not back:
                return
        with self.may_refuse("restore"):
            self.cache.restore(handle)

    @precondition(any_sequence)
    @rule(number=PICK, replace=st.booleans())
    def save_and_load(self, number, replace):
        if replace or not self.saved:
            handle = self.pick(number)
            self.cache.save(handle, self.folder / "saved")
            self.touch(handle)
            self.saved = list(self.model.tokens[handle]), self.model.salts[handle]
            seen["save"] += 1
        with self.may_refuse("load"):
            self.model.adopt(self.cache.load(self.folder / "saved"), *self.saved)

    @precondition(lambda machine: any_sequence(machine) and not machine.recurrent)
    @rule(number=PICK, with_ids=st.booleans())
    def through_transformers(self, number, with_ids):
        handle = self.pick(number)
        tokens, salt = self.model.tokens[handle], self.model.salts[handle]
        past = self.cache.to_past_key_values(handle)
        self.touch(handle)
        seen["export"] += 1
        if with_ids:
            self.model.free(handle)
        with self.may_refuse("import"):
            copy = self.cache.from_past_key_values(past, tokens if with_ids else None, salt=salt)
            self.model.adopt(copy, tokens, salt)

    @invariant()
    def books_are_right(self):
        self.cache.check_integrity()
        assert self.cache.free_bytes >= 0
        for handle, tokens in self.model.tokens.items():
            assert self.cache.length(handle) == len(tokens)

    def teardown(self):
        if self.model:
            for handle in list(self.model.tokens):
                self.model.free(handle)
            self.cache.check_integrity()
            assert self.cache.stats().used_bytes == 0
            seen["evictions"] += self.cache.stats().evictions


def run_machine(folder, number, examples):
    CacheMachine.folder = folder
    options = settings(
        max_examples=examples,
        stateful_step_count=80,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    # Thresholds that these tiny caches would otherwise never reach.
    with (
        mock.patch.object(step_buffer, "SMALL_TABLE", 8),
        mock.patch.object(arena, "EVICTION_BATCHES", 12),
        mock.patch("clikart_trt.cache.host.states.GUESSES", np.array([3, 6, 10, 15, 21])),
        mock.patch("os.fsync"),
    ):
        run_state_machine_as_test(seed(number)(lambda: CacheMachine()), settings=options)


def operations():
    return seen.total() - sum(seen[name] for name in EFFECTS)


def test_any_order_of_operations_serves_the_right_keys_and_leaks_nothing(tmp_path):
    run_machine(tmp_path, 0, examples=60)
    for event in (*EFFECTS, "step refused", "restore", "load", "import", "fork"):
        assert seen[event], f"the run never reached: {event}"


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        for number in range(1, sys.maxsize):
            run_machine(Path(scratch), number, examples=100)
            print(f"{operations():,} operations: {dict(sorted(seen.items()))}", flush=True)
            if operations() >= int(sys.argv[1]):
                break
