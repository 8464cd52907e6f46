"""Processes that build TensorRT-RTX's plans side by side.

A build maps and fills about 140 MB beside its weights, so threads would queue for the process's
page table. `multiprocessing` would run the user's script again in each process.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from queue import LifoQueue
from typing import Any, TypeVar

from clikart_plugins.errors import ClikartError

T = TypeVar("T")


class Workers(ExitStack):
    def __init__(self, count: int) -> None:
        super().__init__()
        # With huge pages, a build spends half as long in the kernel.
        tunables = ":".join(filter(None, ["glibc.malloc.hugetlb=1", os.getenv("GLIBC_TUNABLES")]))
        more = {"PYTHONPATH": os.pathsep.join(sys.path), "GLIBC_TUNABLES": tunables}
        self._idle: LifoQueue[subprocess.Popen[bytes]] = LifoQueue()
        for _ in range(count):
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | more,
                process_group=0,  # Ctrl-C is for the parent, which then kills it.
            )
            self.callback(process.communicate)
            self.callback(process.kill)
            self._idle.put(process)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """From any thread. It returns or raises as `function` does."""
        process = self._idle.get()
        assert process.stdin and process.stdout
        try:
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            result = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError):
            raise ClikartError(
                f"A process that was building a plan ended with status {process.wait()}. With -9, "
                "the host most likely ran out of memory."
            ) from None
        finally:
            self._idle.put(process)
        if isinstance(result, Exception):
            raise result
        return result


def _serve() -> None:
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not get among the results.
    calls = os.fdopen(0, "rb")
    while calls.peek():
        function, arguments = pickle.load(calls)
        try:
            result = function(*arguments)
        except Exception as error:
            result = error
        pickle.dump(result, results)
        results.flush()


if __name__ == "__main__":
    _serve()
