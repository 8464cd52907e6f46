"""Limits, keys, disconnects, failures and draining, on servers that the tests start on loopback."""

import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import openai
import pytest

from clikart_trt import ClikartError
from clikart_trt.server.options import ServerOptions
from clikart_trt.server.service import Service
from tests.support.generation import (
    Hooked,
    assert_all_freed,
    load,
    openai_client,
    serving,
    wait_until,
)
from tests.support.models import tiny_bundle

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's /v1/completions

JSON = {"content-type": "application/json"}
LONG = {"model": "tiny", "prompt": "Hi", "max_tokens": 250, "ignore_eos": True}
SHORT = json.dumps(LONG | {"max_tokens": 2}).encode()


def send(port, path="/v1/completions", body=None, headers=JSON):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET" if body is None else "POST", path, body, headers)
    return connection


def ask(*arguments, **named):
    with closing(send(*arguments, **named)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def refused(*arguments, **named):
    """The status of a reply that must be in OpenAI's error form."""
    status, text = ask(*arguments, **named)
    assert set(json.loads(text)["error"]) == {"message", "type", "param", "code"}
    return status


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "gpu-box"])
def test_other_addresses_need_a_key_or_an_opt_out(host):
    with pytest.raises(ClikartError, match="--api-key"):
        ServerOptions(host=host)
    with pytest.raises(ClikartError, match="empty"):
        ServerOptions(host=host, api_key="")
    assert ServerOptions(host=host, allow_unauthenticated=True).host == host
    assert "secret" not in repr(ServerOptions(host=host, api_key="secret"))


def test_a_key_guards_all_but_health():
    with serving(load(), api_key="secret") as (port, _):
        assert ask(port, "/health")[0] == 200
        assert refused(port, "/metrics") == refused(port, "/v1/models") == 401
        assert refused(port, body=SHORT, headers=JSON | {"authorization": "Bearer é"}) == 401
        with openai_client(port, "wrong") as client, pytest.raises(openai.AuthenticationError):
            client.completions.create(model="tiny", prompt="Hi")
        with openai_client(port, "secret") as client:
            assert client.completions.create(model="tiny", prompt="Hi").choices


def test_malformed_and_oversized_bodies():
    with serving(load(), max_body_bytes=1000) as (port, _):
        for body in (b"", b"{", b"[]", b"\xff", b'{"model": "tiny"}', b"[" * 900):
            assert refused(port, body=body) == 400
        assert ask(port, body=b"\xef\xbb\xbf" + SHORT)[0] == 200
        assert refused(port, body=SHORT + b" " * 1000) == 413
        assert refused(port, body=iter([SHORT, b" " * 1000])) == 413
        # Refused on its header, without waiting for a body that never comes.
        assert refused(port, body=b"", headers=JSON | {"content-length": "999999999"}) == 413
        assert refused(port, "/v1/embeddings", SHORT) == 404
        assert refused(port, "/v1/completions") == 405


def test_a_web_page_cannot_use_a_keyless_server():
    with serving(load()) as (port, _):
        assert refused(port, body=SHORT, headers={"content-type": "text/plain"}) == 415
        assert refused(port, body=SHORT, headers=JSON | {"host": "page.invalid"}) == 403
        assert ask(port, body=SHORT, headers=JSON | {"host": f"localhost:{port}"})[0] == 200


def test_a_full_queue_answers_503_at_once_and_a_queued_disconnect_makes_room():
    runtime, go = load(), threading.Event()
    Hooked(runtime, lambda batch: go.wait(60))
    with serving(runtime, max_queue=1) as (port, service):
        held = [send(port, body=SHORT) for _ in range(9)]
        wait_until(lambda: service.engine.pending == 9)
        assert refused(port, body=SHORT) == 503
        held.pop().close()
        wait_until(lambda: service.engine.pending == 8)
        held.append(send(port, body=SHORT))
        go.set()
        for connection in held:
            with closing(connection):
                assert connection.getresponse().status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_blocks(stream):
    runtime = load()
    Hooked(runtime, lambda batch: time.sleep(0.02))
    with serving(runtime) as (port, service):
        engine = service.engine
        with closing(send(port, body=json.dumps(LONG | {"stream": stream}))):
            wait_until(lambda: engine.counters.steps > 2)
        wait_until(lambda: not engine.status().running_sequences)
        assert engine.counters.steps < 250
        wait_until(lambda: "clikart_cache_used_bytes 0.0" in ask(port, "/metrics")[1])
        assert 'clikart_requests_total{status="499"} 1.0' in ask(port, "/metrics")[1]
    assert_all_freed(runtime)


def test_a_failed_step_is_its_requests_error_and_a_lost_gpu_turns_health_red():
    runtime = load()
    hook = Hooked(runtime, lambda batch: 1 / 0)
    with serving(runtime) as (port, _), openai_client(port) as client:
        assert refused(port, body=SHORT) == 500
        hook.before = lambda batch: 1 / int(batch.positions[-1] - 3)
        chunks = client.completions.create(model="tiny", prompt="Hi", temperature=0, stream=True)
        next(chunks)
        with pytest.raises(openai.APIError, match="A step failed"):
            list(chunks)
        assert ask(port, body=SHORT)[0] == ask(port, "/health")[0] == 200
        metrics = ask(port, "/metrics")[1]
        assert "clikart_failed_steps_total 2.0" in metrics
        assert "clikart_generated_tokens_total 4.0" in metrics

        def lost(*batch):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

        hook.before = runtime.synchronize = lost
        assert refused(port, body=SHORT) == 500
        assert refused(port, "/health") == refused(port, body=SHORT) == 503


def test_the_command_serves_and_sigterm_drains():
    command = [sys.executable, "-m", "clikart_trt", "serve", tiny_bundle(), "--port", "0"]
    with subprocess.Popen(
        [*command, "--model-name", "tiny"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            announced = next(line for line in server.stderr if "Serving" in line)
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", announced)[1])
            with closing(
                send(port, body=json.dumps(LONG | {"n": 32, "stream": True}))
            ) as connection:
                response = connection.getresponse()
                server.send_signal(signal.SIGTERM)
                events = response.read().decode().split("\n\n")
            assert len(events) == 32 * 250 + 2
            assert events[-2] == "data: [DONE]"
            assert server.wait(60) == 0
            assert "leaked" not in server.stderr.read()
        finally:
            server.kill()


def stalled(port, body):
    """A connection that has asked, and takes next to nothing of the answer."""
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.sock.connect(("127.0.0.1", port))
    connection.request("POST", "/v1/completions", json.dumps(body), JSON)
    return closing(connection)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stalled_reader_holds_no_place_and_is_cut_off(stream):
    large = LONG | {"prompt": "x" * 250, "max_tokens": 1, "echo": True, "logprobs": 20, "n": 128}
    with serving(load(), max_queue=120, client_seconds=2) as (port, service):
        connections = service.server.server_state.connections
        with stalled(port, large | {"stream": stream}):
            wait_until(lambda: service.engine.counters.generated_tokens == 128)
            assert ask(port, body=SHORT)[0] == 200
            wait_until(lambda: not connections)
        assert 'clikart_requests_total{status="499"} 1.0' in ask(port, "/metrics")[1]


def test_silent_connections_are_closed_and_a_slow_answer_is_not():
    runtime, go = load(), threading.Event()
    Hooked(runtime, lambda batch: go.wait(60))
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\ncontent-type: application/json\r\n"
    with serving(runtime, client_seconds=0.5) as (port, service), ExitStack() as stack:
        waiting = stack.enter_context(closing(send(port, body=SHORT)))
        for sent in (b"", head, head + b"content-length: 9\r\n\r\n{"):
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(sent)
        for count in (4, 1):
            wait_until(lambda count=count: len(service.server.server_state.connections) == count)
        go.set()
        assert waiting.getresponse().status == 200


def test_near_the_file_limit_the_longest_silent_give_way():
    with serving(load()) as (port, service), ExitStack() as stack:
        service.server.most_connections = 4
        for _ in range(12):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert ask(port, "/health")[0] == 200
        wait_until(lambda: len(service.server.server_state.connections) <= 4, seconds=10)


def test_long_prompts_and_grammars_keep_no_small_request_waiting(monkeypatch):
    go, prepare = threading.Event(), Service._prepare
    monkeypatch.setattr(
        Service, "_prepare", lambda s, b: (b.max_tokens == 2 or go.wait(60)) and prepare(s, b)
    )
    with serving(load()) as (port, service), ExitStack() as stack:
        slow = [LONG | {"prompt": "x" * 99_999}] * 8 + [LONG | {"guided_regex": "("}] * 8
        held = [stack.enter_context(closing(send(port, body=json.dumps(body)))) for body in slow]
        wait_until(lambda: service.engine.pending == 16)
        assert ask(port, body=SHORT)[0] == 200
        go.set()
        assert {connection.getresponse().status for connection in held} == {400}


def test_unfinished_large_bodies_take_bounded_memory(monkeypatch):
    monkeypatch.setattr("clikart_trt.server.app.BODIES_AT_ONCE", 1)
    large = SHORT + b" " * 60_000
    with serving(load(), max_body_bytes=100_000) as (port, _):
        with closing(send(port, body=large, headers=JSON | {"content-length": "99999"})):
            assert ask(port, "/health")[0] == 200  # by now the server has read what there is
            wait_until(lambda: ask(port, body=large)[0] == 503)
            assert ask(port, body=SHORT)[0] == 200
        wait_until(lambda: ask(port, body=large)[0] == 200)


def test_a_reply_past_the_limit_on_logprobs_is_refused(monkeypatch):
    monkeypatch.setattr("clikart_trt.server.service.MOST_LOGPROBS", 1000)
    with serving(load()) as (port, _):
        assert refused(port, body=json.dumps(LONG | {"logprobs": 4})) == 400


def test_at_the_drain_deadline_requests_end_with_an_error():
    runtime = load()
    Hooked(runtime, lambda batch: time.sleep(0.05))
    with serving(runtime, drain_seconds=0) as (port, service), openai_client(port) as client:
        ask = {"model": "tiny", "extra_body": {"ignore_eos": True}, "stream": True}
        streams = [
            client.completions.create(prompt="Hi", max_tokens=250, **ask),
            client.responses.create(input="Hi", **ask),
        ]
        with closing(send(port, body=json.dumps(LONG))) as whole:
            wait_until(lambda: service.engine.pending == 3)
            service.server.should_exit = True
            response = whole.getresponse()
            assert (response.status, json.load(response)["error"]["type"]) == (503, "server_error")
        for stream in streams:
            with pytest.raises(openai.APIError, match="stopped before"):
                list(stream)
    assert_all_freed(runtime)


def test_buckets_are_warm_before_a_service_exists_to_report_ready():
    runtime, warmed = load(), []
    backend = Hooked(runtime)
    backend.has_buckets = True
    backend.warm_up = lambda batch, largest_only: warmed.append(
        (len(batch.positions), largest_only)
    )
    Service(runtime, ServerOptions())
    assert sorted(warmed) == [(1, False), (2, False)]  # decode steps, and the others
    assert_all_freed(runtime)
