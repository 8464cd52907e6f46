"""What a runtime's loop knows of one of those who use it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue

from clikart_trt.generation.request import Delta, Request, Sample


@dataclass
class Counters:
    """A shared step and its tokens count once, for the caller whose thread ran it."""

    steps: int = 0
    failed_steps: int = 0
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(eq=False)
class Caller:
    """One `Engine`'s settings, requests and unread deltas."""

    engine: Callable[[], object]
    """A weak reference. The next step cancels a dropped engine's requests: `__del__` could do so
    sooner, but would swallow a Ctrl-C."""
    overlap: bool
    max_step_tokens: int
    counters: Counters = field(default_factory=Counters)
    peak_bytes: int = 0
    requests: dict[Request, list[Sample]] = field(default_factory=dict)
    """Those that have not ended."""
    deltas: deque[Delta] = field(default_factory=deque)
    steps_away: int = 0
    """Steps that others have run since it last waited for one."""
    waiting: bool = False
    bell: SimpleQueue[None] = field(default_factory=SimpleQueue)
    """What its thread sleeps on. Unlike an `Event`, it may be rung from a signal handler."""

    def wake(self) -> None:
        if self.bell.empty():
            self.bell.put(None)
