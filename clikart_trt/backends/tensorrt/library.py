"""Imports either TensorRT, and turns the errors that it logs into exceptions."""

import logging
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

from clikart_plugins.errors import ClikartError
from clikart_trt.backends import host

log = logging.getLogger("clikart_trt.tensorrt")

# As in "[shapes.cpp::check::25] Error Code 4: " and " In check at /_src/shapes.cpp:25".
SOURCE_LOCATION = re.compile(r"^\[\S+\] |Error Code \d+: |\s*In \S+ at \S+:\d+")
LONGEST_CAUSE = 600


class TensorRTError(ClikartError):
    """A TensorRT call that failed. The message carries TensorRT's own account."""


class Library:
    """A TensorRT module and its logger. TensorRT keeps the first logger for the process's life."""

    def __init__(self, backend: str, trt: Any) -> None:
        self.backend = backend
        self.trt = trt
        self.version: str = trt.__version__
        self._errors: deque[str] = deque(maxlen=64)
        self._thread = threading.local()
        errors, thread = self._errors, self._thread

        class Logger(trt.ILogger):
            def log(self, severity: Any, message: str) -> None:
                log.debug("%s: %s", severity.name, message)
                if severity in (trt.ILogger.Severity.ERROR, trt.ILogger.Severity.INTERNAL_ERROR):
                    errors.append(message)
                elif listener := getattr(thread, "listener", None):
                    listener(message)

        self.logger = Logger()

    @contextmanager
    def listening(self, listener: Callable[[str], None]) -> Iterator[None]:
        """Gives `listener` what this thread's calls log, errors aside. Builds share the logger."""
        self._thread.listener = listener
        try:
            yield
        finally:
            self._thread.listener = None

    def forget_errors(self) -> None:
        """Starts a piece of work, so that its failure is not blamed on an older error."""
        self._errors.clear()

    def failure(self, action: str, cause: str | None = None, fix: str = "") -> TensorRTError:
        """The error for a call that returned False or None.

        Without a `cause`, it gives the first error logged, since the later ones follow from it.
        """
        cause = cause or next(iter(self._errors), "it gave no reason")
        self._errors.clear()
        cause = " ".join(SOURCE_LOCATION.sub("", cause).split())[:LONGEST_CAUSE].rstrip(".")
        return TensorRTError(f"{self.backend} could not {action}: {cause}. {fix}".strip())


def load_library(backend: str) -> Library:
    """Imports "tensorrt" or "tensorrt-rtx". Only the first gets our plugin: the other aborts."""
    if not host.installed(backend):
        raise host.BackendError(host.not_installed(backend))
    try:
        trt = import_module(host.MODULES[backend])
    except (ImportError, OSError) as error:
        raise host.BackendError(
            f"{backend} is installed, but does not load: {error}. "
            f"Install it again: {host.INSTALL[backend]}"
        ) from error
    return _library(backend, trt)


@cache
def _library(backend: str, trt: Any) -> Library:
    library = Library(backend, trt)
    if backend == host.TENSORRT:
        from clikart_plugins.tensorrt.plugin import register

        # The parser makes NVIDIA's own plugins of some operators, such as a ScatterElements that
        # adds, and a plan loads only where its plugins are registered.
        if not trt.init_libnvinfer_plugins(library.logger, ""):
            raise library.failure("register its own plugins")
        register(trt)
    return library
