"""What the runtime lends to the plugins of an engine, and what a plan stores of each op."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from clikart_plugins.errors import ClikartError
from clikart_plugins.indices import IndexAddresses

if TYPE_CHECKING:
    from clikart_plugins.ops.base import Op
    from clikart_plugins.ops.executors import Executors

Fields = dict[str, np.ndarray]


class PluginError(ClikartError):
    """An engine whose plugins do not suit the runtime that loads it."""


def field_types(kind: type[Op]) -> dict[str, str]:
    """The ONNX parser delivers int32 and float32, whatever a creator declares."""
    return {"layer": "int32"} | kind.attributes


def plugin_fields(index: int, op: Op) -> Fields:
    """The attributes of the node of op number `index`. A feature that it lacks has none."""
    types = field_types(type(op))
    values = {"layer": index} | {name: getattr(op, name) for name in op.attributes}
    present = [name for name in types if values[name] is not None and values[name] is not False]
    return {name: np.array(values[name], types[name]) for name in present}


class PluginHost:
    """Lends a runtime's kernels to the plugins of one engine, and keeps what they raise.

    TensorRT turns an exception in a callback into a status code, and prints it.
    """

    loading: ClassVar[PluginHost | None] = None
    builds: ClassVar[list[object]] = []
    """One entry for each of our builds that is under way."""
    _lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, ops: Sequence[Op]) -> None:
        self._ops = dict(enumerate(ops))
        self._executors: Callable[[], Executors | None] = lambda: None
        self._errors: list[BaseException] = []
        self._launches = 0

    @classmethod
    @contextmanager
    def building(cls) -> Iterator[None]:
        """The builder may deserialize plugins to time them, and those must pass in silence."""
        cls.builds.append(None)
        try:
            yield
        finally:
            cls.builds.pop()

    def lend(self, executors: Executors) -> None:
        """The caller keeps `executors` alive."""
        for executor in executors.by_kind.values():
            if not hasattr(executor, "enqueue"):
                executor = getattr(executor, "executor", executor)
                raise PluginError(
                    f"The plugin launches the CUDA kernels, and cannot use "
                    f"{type(executor).__name__}. Build with --piecewise to run another attention."
                )
        # TensorRT's bindings leak references to plugins, which must not keep the cache alive.
        self._executors = weakref.ref(executors)

    @contextmanager
    def adopting(self) -> Iterator[None]:
        """Takes on the plugins that are deserialized inside the block, and their later clones."""
        with self._lock, self._reporting():
            PluginHost.loading = self
            try:
                yield
            finally:
                PluginHost.loading = None

    @contextmanager
    def executing(self) -> Iterator[None]:
        """Raises unless every op launches, without an error, inside the block."""
        self._launches = 0
        with self._reporting():
            yield
        if self._launches != len(self._ops):
            raise PluginError(
                f"The engine ran {self._launches} plugins, but the bundle has "
                f"{len(self._ops)}. Build the bundle again."
            )

    def adopt(self, kind: type[Op], fields: Fields) -> None:
        with self._recording():
            index = int(fields["layer"][0])
            op = self._ops.get(index)
            expected = plugin_fields(index, op) if isinstance(op, kind) else {}
            if fields.keys() != expected.keys() or not all(
                np.array_equal(fields[name], value.ravel()) for name, value in expected.items()
            ):
                raise PluginError(
                    f"Layer {index} of the engine is not the {kind.op_type} that the bundle's "
                    "manifest describes. Build the bundle again."
                )

    def launch(
        self, index: int, tokens: int, inputs: list[int], outputs: list[int], stream: int
    ) -> None:
        """`inputs` are the addresses of the op's inputs, then those of its `index_inputs`."""
        with self._recording():
            executors = self._executors()
            if executors is None:
                raise PluginError("The runtime that loaded this engine is gone.")
            own = len(self._ops[index].inputs)
            indices = IndexAddresses(*inputs[own:])
            executors.enqueue(index, tokens, [*inputs[:own], *outputs], indices, stream)
            self._launches += 1

    @contextmanager
    def _recording(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # Ctrl-C too, or TensorRT would swallow it.
            self._errors.append(error)
            raise

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Raises a plugin's own error in place of the bare failure that TensorRT made of it."""
        try:
            yield
        finally:
            if self._errors:
                del self._errors[1:]
                raise self._errors.pop()
