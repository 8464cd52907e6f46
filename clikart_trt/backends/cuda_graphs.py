"""Captures a function's launches once for each key, and replays them afterwards."""

import gc
import logging
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch

log = logging.getLogger(__name__)

# torch allows a process one capture at a time, and begins each by synchronizing the whole GPU,
# which CUDA forbids during another.
_CAPTURING = threading.Lock()
# After a capture that CUDA has voided, torch's allocator keeps a pointer to the graph.
_FAILED: list[torch.cuda.CUDAGraph] = []


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


class CudaGraphs:
    def __init__(self, device: torch.device, *, enabled: bool) -> None:
        self.enabled = enabled and can_capture(device)
        self.graphs: dict[Hashable, torch.cuda.CUDAGraph | None] = {}
        """None where the work cannot be captured."""
        # The graphs never overlap and keep nothing in their pool between steps, so they share it.
        self._pool = torch.cuda.graph_pool_handle() if self.enabled else None

    def run(
        self, key: Hashable, launch: Callable[[], object], capturable: Callable[[], bool]
    ) -> None:
        """A key's first run calls `launch`, and then captures a second call, which runs nothing.

        So for one key `launch` must always queue the same work at the same addresses, and never
        wait for the device. `capturable` is asked between the two calls.
        """
        if self.enabled and (graph := self.graphs.get(key)) is not None:
            graph.replay()
            return
        launch()
        if self.enabled and key not in self.graphs:
            self.graphs[key] = self._capture(launch) if capturable() else None

    def _capture(self, launch: Callable[[], object]) -> torch.cuda.CUDAGraph | None:
        stream = torch.cuda.current_stream()
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(
            graph,
            pool=self._pool,
            stream=None if stream == torch.cuda.default_stream() else stream,
            # Other threads go on with CUDA: TensorRT-RTX's compiler, or a second runtime.
            capture_error_mode="thread_local",
        )
        try:
            # Where ending a capture raises, torch does not go back to the caller's stream.
            with _CAPTURING, _no_collection(), torch.cuda.stream(stream), capture:
                launch()
        except Exception as error:  # CUDA's, TensorRT's or the model's own
            log.warning("A CUDA graph could not be captured, so such steps run slower: %s", error)
            self._pool = torch.cuda.graph_pool_handle()  # torch may still be recording into the old
            _FAILED.append(graph)
            return None
        return graph


@contextmanager
def _no_collection() -> Iterator[None]:
    """Collecting a dead runtime frees graphs and device memory, which would void a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
