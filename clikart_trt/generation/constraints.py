"""Which tokens each sample's grammar allows next. No mask is made on the loop's thread."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

from clikart_trt.generation.grammar import Grammar, cause_of_error
from clikart_trt.generation.params import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher

USUAL_SECONDS = 0.0005
"""Most masks take a tenth of this."""
SPARE_SECONDS = 0.002
"""How far beyond that a step waits for one request's masks, before it goes on without them."""
PROBATION = 32
"""Quick masks in a row, after which steps wait for a slow grammar again."""


class Constraint:
    """One sample's place in its grammar. A mask has a bit for each token, lowest first."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.coming: Future[list[bytes]] | None = None
        """The next mask, which the grammar's own thread has made or is making."""
        self._matcher: LLMatcher | None = None
        self._unread: list[int] = []

    @property
    def is_slow(self) -> bool:
        return bool(self.coming or (self.grammar.slow and (self._matcher or self._unread)))

    def advance(self, tokens: list[int]) -> None:
        self._unread += tokens
        self.coming = None

    def is_ready(self) -> bool:
        """Whether a step may ask for its masks. If not, the work has begun: do not `advance`."""
        if not self.coming and self.is_slow and self.grammar.thread:
            self.coming = self.grammar.thread.submit(self._on_probation)
        return not self.coming or self.coming.done()

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        """For the next token, and for that after each draft that the grammar allows."""
        if self._matcher is None:
            if not self._unread:
                return [self.grammar.first_mask]
            self._matcher = self.grammar.start.deep_copy()
        matcher, tokens, self._unread = self._matcher, self._unread, []
        matcher.consume_tokens(tokens)
        masks = [matcher.compute_bitmask()]
        for draft in drafts:
            if matcher.is_stopped() or not matcher.try_consume_tokens([draft]):
                break
            masks.append(matcher.compute_bitmask())
        if len(masks) > 1:
            matcher.rollback(len(masks) - 1)
        if matcher.is_error():
            raise RequestError(f"The grammar cannot go on: {cause_of_error(matcher)}. Simplify it.")
        return masks

    def _on_probation(self) -> list[bytes]:
        start, grammar = time.thread_time(), self.grammar
        masks = self.masks(())
        was_quick = time.thread_time() - start < USUAL_SECONDS
        grammar.slow = max(grammar.slow - 1, 0) if was_quick else PROBATION
        return masks


class _Thread(ThreadPoolExecutor):
    """Makes masks in turn. It counts its own CPU time, so a busy host makes no grammar slow."""

    def __init__(self) -> None:
        super().__init__(1, "clikart-grammar")
        self._clock = time.pthread_getcpuclockid(self.submit(threading.get_ident).result())
        self._now: tuple[Grammar, float] | None = None
        """The grammar in hand, and the time at which it will have had its share of this step."""
        self.spare: dict[Grammar, float] = defaultdict(lambda: SPARE_SECONDS)

    def masks(self, constraint: Constraint, drafts: Sequence[int]) -> list[bytes]:
        grammar = constraint.grammar
        end = time.thread_time() + self.spare[grammar] + USUAL_SECONDS * (1 + len(drafts))
        self._now = grammar, end
        try:
            return constraint.masks(drafts)
        finally:
            self._now = None
            self.spare[grammar] = end - time.thread_time()

    def overdue(self) -> Grammar | None:
        now = self._now
        return now[0] if now and time.clock_gettime(self._clock) > now[1] else None


class MaskMaker:
    """Makes a step's masks on a thread. A slow grammar is left that thread, and the others move."""

    def __init__(self) -> None:
        self._thread: _Thread | None = None

    def make(self, drafts: dict[Constraint, list[int]]) -> dict[Constraint, Future[list[bytes]]]:
        """The finished work. A constraint that is missing has just turned slow."""
        done: dict[Constraint, Future[list[bytes]]] = {}
        while quick := [c for c in drafts if c not in done and not c.is_slow]:
            thread = self._thread = self._thread or _Thread()
            thread.spare.clear()
            work = {c: thread.submit(thread.masks, c, drafts[c]) for c in quick}
            while wait([work[quick[-1]]], USUAL_SECONDS).not_done:
                if slow := thread.overdue():
                    self._thread, slow.thread, slow.slow = None, thread, PROBATION
                    break
            # From the last, so that the thread begins none after one that was cancelled.
            for constraint, future in reversed(work.items()):
                if future.cancel():
                    continue
                if future.done():
                    done[constraint] = future
                else:
                    constraint.coming = future
        return done | {c: c.coming for c in drafts if c.coming and c.coming.done()}
