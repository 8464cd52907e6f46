"""Two CPU replicas on a local Ray, one of them killed under load."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from ipaddress import ip_address
from pathlib import Path

import openai
import psutil
import pytest

from clikart_trt import ClikartError
from tests.support.generation import greedy, load, openai_client, random_prompts, wait_until
from tests.support.models import tiny_bundle

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # With no such file, Ray asks cloud metadata services where it runs, even with statistics off.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_worker_niceness", "0")  # or other tests starve the replicas
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback only, on Linux too
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        import ray
        from ray import serve

        hook = {"worker_process_setup_hook": "tests.support.ray_loopback.install"}
        cluster = ray.init(
            "local",
            num_cpus=2,
            num_gpus=0,
            resources={"TPU": 0},
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=100 << 20,
            runtime_env=hook,
        )
        try:
            serve.start(http_options={"host": "127.0.0.1", "port": port})
            # The manual's line, on this cluster.
            command = [Path(sys.executable).with_name("serve"), "run", "--non-blocking"]
            command += ["--address", cluster.address_info["gcs_address"]]
            command += ["--runtime-env-json", json.dumps(hook), "clikart_trt.server.ray:build_app"]
            command += [f"bundle={tiny_bundle()}", "replicas=2", "gpus=0", "model_name=tiny"]
            patch.setenv("CLIKART_API_KEY", "007")
            subprocess.run([*command, "drain_seconds=1"], check=True, timeout=300)
            yield port
        finally:
            serve.shutdown()
            ray.shutdown()


def replicas():
    import ray

    actors = ray.util.list_named_actors(all_namespaces=True)
    return [actor for actor in actors if "#model#" in actor["name"]]


def complete(client, prompt, max_tokens=1, **more):
    settings = {"ignore_eos": True, "return_token_ids": True}
    return client.completions.create(
        model="tiny",
        prompt=prompt,
        max_tokens=max_tokens,
        temperature=0,
        extra_body=settings,
        **more,
    )


def test_this_cluster_listens_on_loopback_only(port):
    listening = {
        ip_address(connection.laddr.ip.removeprefix("::ffff:"))
        for child in psutil.Process().children(recursive=True)
        if child.status() != psutil.STATUS_ZOMBIE
        for connection in child.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    }
    assert listening
    assert all(address.is_loopback for address in listening)


def test_the_api_and_its_refusals_pass_through(port):
    chat = [{"role": "user", "content": "Hi"}]
    with openai_client(port, "007") as client:
        assert [card.id for card in client.models.list()] == ["tiny"]
        chunks = client.chat.completions.create(
            model="tiny", messages=chat, max_tokens=8, temperature=0, stream=True
        )
        text = "".join(chunk.choices[0].delta.content for chunk in chunks)
        assert text == load().generate(chat, greedy(8, ignore_eos=False))[0].text
        with pytest.raises(openai.BadRequestError, match="out of range"):
            complete(client, [9999])
    with openai_client(port, "7") as client, pytest.raises(openai.AuthenticationError):
        complete(client, "Hi")


def test_grammars_tools_responses_and_large_replies_pass_through(port):
    tool = {"type": "function", "name": "f"}
    with openai_client(port, "007") as client:
        with client.responses.stream(
            model="tiny",
            input="Hi",
            text={"format": {"type": "json_schema", "schema": {"const": 7}}},
        ) as stream:
            assert stream.get_final_response().output_text == "7"
        with pytest.raises(openai.BadRequestError, match="tool_choice"):
            client.responses.create(
                model="tiny", input="Hi", tools=[tool], tool_choice=tool | {"name": "g"}
            )
        chat = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}
        chat["tools"] = [{"type": "function", "function": {"name": "f"}}]
        chat |= {"tool_choice": "required", "parallel_tool_calls": False}
        with client.chat.completions.stream(**chat) as stream:
            replies = [stream.get_final_completion(), client.chat.completions.create(**chat)]
        for reply in replies:
            (call,) = reply.choices[0].message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == ("f", {})
        (choice,) = complete(client, "x" * 200, echo=True, logprobs=20).choices
        assert len(choice.logprobs.top_logprobs) == 201


def test_metrics_come_from_every_replica(port):
    from prometheus_client.parser import text_string_to_metric_families

    with openai_client(port, "007") as client:
        complete(client, "Hi")
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", "/metrics", headers={"authorization": "Bearer 007"})
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    (steps,) = [family.samples for family in families if family.name == "clikart_steps"]
    assert len({sample.labels["replica"] for sample in steps}) == 2
    assert sum(sample.value for sample in steps) > 0


def test_a_prefix_goes_to_the_replica_that_holds_it(port):
    with openai_client(port, "007") as client:
        for opening in random_prompts(*[64] * 6):
            replies = [complete(client, [*opening, ending]) for ending in range(4)]
            assert [r.usage.prompt_tokens_details.cached_tokens for r in replies] == [0, 64, 64, 64]


def test_no_request_is_lost_when_a_replica_dies_under_load(port):
    import ray

    prompts = random_prompts(*[20] * 40, seed=1)
    want = [completion.token_ids for completion in load().generate(prompts, greedy(100))]
    victim, _ = replicas()
    with openai_client(port, "007") as client, ThreadPoolExecutor(16) as threads:
        replies = [threads.submit(complete, client, prompt, 100) for prompt in prompts]
        replies[0].result()
        ray.kill(ray.get_actor(**victim))
        assert not replies[-1].done()
        assert [reply.result().choices[0].token_ids for reply in replies] == want
    wait_until(lambda: len(replicas()) == 2 and victim not in replicas(), seconds=120)


def test_ray_needs_a_key_or_an_opt_out(port, monkeypatch):
    from clikart_trt.server.ray import build_app

    monkeypatch.delenv("CLIKART_API_KEY", raising=False)
    with pytest.raises(ClikartError, match="CLIKART_API_KEY"):
        build_app({"bundle": str(tiny_bundle())})
