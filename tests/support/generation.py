"""What the generation and server tests share."""

import socket
import threading
import time
from contextlib import contextmanager

import numpy as np

from clikart_trt import Runtime, SamplingParams
from clikart_trt.backends.base import Backend
from tests.support.models import VOCAB, tiny_bundle


def greedy(max_tokens=12, **settings):
    return SamplingParams(max_tokens=max_tokens, temperature=0, **{"ignore_eos": True} | settings)


def random_prompts(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(3, VOCAB - 1, length).tolist() for length in lengths]


def load(family="llama", layout="paged", **options):
    return Runtime.load(tiny_bundle(family, layout=layout), **options)


def stepwise_greedy(runtime, prompt, count):
    """One sequence alone through `step`, with no scheduler and no reused prefix."""
    handle, new, output = runtime.cache.add_sequence(), prompt, []
    for _ in range(count):
        new = [int(runtime.step([handle], [new])[0].argmax())]
        output += new
    runtime.cache.free(handle)
    return output


def assert_all_freed(runtime):
    stats = runtime.cache.stats()
    assert (stats.sequences, stats.used_bytes) == (0, 0)
    runtime.cache.check_integrity()


class Hooked(Backend):
    """Stands in front of a runtime's backend. `before` sees each batch, and may raise or wait."""

    def __init__(self, runtime, before=lambda batch: None):
        self.before, self._backend = before, runtime.backend
        runtime.backend = self

    def forward(self, batch):
        self.before(batch)
        return self._backend.forward(batch)


def wait_until(holds, seconds=30):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


@contextmanager
def serving(runtime, **settings):
    """A server for the model "tiny" on a free loopback port. Gives its port and its service."""
    from clikart_trt.server.local import create_server
    from clikart_trt.server.options import ServerOptions
    from clikart_trt.server.service import Service

    options = ServerOptions(model_name="tiny", **{"drain_seconds": 5} | settings)
    service = Service(runtime, options)
    server = service.server = create_server(service, options)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield listener.getsockname()[1], service
        finally:
            server.should_exit = True
            thread.join()


def openai_client(port, api_key="none", kind="OpenAI"):
    """The official client, with no retries to hide an error and no proxy from the environment."""
    import openai

    transport = openai.DefaultAsyncHttpxClient if "Async" in kind else openai.DefaultHttpxClient
    return getattr(openai, kind)(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key=api_key,
        max_retries=0,
        timeout=120,
        http_client=transport(trust_env=False),
    )
