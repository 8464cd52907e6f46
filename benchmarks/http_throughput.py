"""Throughput through `clikart-trt serve`, as a share of the same requests' in process.

    python -m benchmarks.http_throughput BUNDLE [--requests N]

The server is a process of its own on loopback, and the client is the official `openai` one. Every
run has a salt of its own, so none finds another's prefixes.
"""

import argparse
import asyncio
import os
import re
import subprocess
import sys
import time

import numpy as np
import openai
import psutil

from clikart_trt import Engine, Runtime
from clikart_trt.cli.bench_workloads import WORKLOADS, Job, make_jobs

WARM_UP = [Job([0, 0], 3)]


def clocks(*others: psutil.Process) -> np.ndarray:
    """Wall time, and the CPU time of this process and `others`."""
    cpu = sum(sum(process.cpu_times()[:2]) for process in (psutil.Process(), *others))
    return np.array([time.perf_counter(), cpu])


def in_process(bundle: str, requests: int | None) -> tuple[list[Job], np.ndarray]:
    runtime = Runtime.load(bundle)
    count = requests or runtime.cache.max_sequences
    jobs = make_jobs(WORKLOADS["chat"], count, Engine(runtime).max_length, runtime.vocab, seed=0)
    for batch in (WARM_UP, jobs):
        start = clocks()
        runtime.generate([job.prompt for job in batch], [job.params for job in batch])
    return jobs, clocks() - start


async def through_http(
    url: str, server: psutil.Process, jobs: list[Job], *, stream: bool
) -> np.ndarray:
    transport = openai.DefaultAsyncHttpxClient(trust_env=False)
    client = openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, http_client=transport)

    async def complete(job: Job) -> None:
        reply = await client.completions.create(
            model="bench",
            prompt=job.prompt,
            max_tokens=job.output,
            temperature=0,
            stream=stream,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True, "cache_salt": str(stream)},
        )
        last = [chunk async for chunk in reply][-1] if stream else reply
        if last.usage.completion_tokens != job.output:
            raise RuntimeError(f"Asked for {job.output} tokens, and got {last.usage}.")

    async with client:
        for batch in (WARM_UP, jobs):
            start = clocks(server)
            await asyncio.gather(*map(complete, batch))
    return clocks(server) - start


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle")
    parser.add_argument("--requests", type=int, help="default: the bundle's batch")
    args = parser.parse_args(arguments)

    jobs, direct = in_process(args.bundle, args.requests)
    seconds = {"In process": direct}
    command = [sys.executable, "-m", "clikart_trt", "serve", args.bundle, "--port", "0"]
    command += ["--model-name", "bench", "--max-queue", str(len(jobs))]
    environment = os.environ | {"CLIKART_API_KEY": "none"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            announced = (re.search(r"Serving .* at (\S+)", line) for line in server.stderr)
            url = next(filter(None, announced))[1]
            for name, stream in (("HTTP", False), ("HTTP, streamed", True)):
                seconds[name] = asyncio.run(
                    through_http(url, psutil.Process(server.pid), jobs, stream=stream)
                )
        finally:
            server.terminate()

    tokens = sum(job.output for job in jobs)
    print("| Path | Output tokens/s | Share of in process | CPU seconds, with the client's |")
    print("|---|--:|--:|--:|")
    for name, (taken, cpu) in seconds.items():
        print(f"| {name} | {tokens / taken:.1f} | {direct[0] / taken:.0%} | {cpu:.1f} |")


if __name__ == "__main__":
    main()
