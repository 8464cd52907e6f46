"""`clikart-trt bench`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from clikart_trt.cli.load_options import Backend, BundlePath, CacheGib, Check, KVDtype, load

if TYPE_CHECKING:
    from rich.table import Table

    from clikart_trt.cli.bench_workloads import Measurement


def bench(
    bundle: BundlePath,
    workload: Annotated[
        list[str] | None, typer.Option(help="chat, shared-prefix or long-context. Default: all.")
    ] = None,
    requests: Annotated[
        int | None, typer.Option(min=1, help="For each workload. Default: twice those in flight.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    backend: Backend = "auto",
    kv_dtype: KVDtype = "auto",
    cache_gib: CacheGib = None,
    check: Check = True,
) -> None:
    """Measure a bundle's latency, throughput and cache memory."""
    from rich.console import Console

    from clikart_trt.cli.bench_workloads import WORKLOADS, run_workload

    results: dict[str, Measurement] = {}
    with Console(stderr=True).status("Loading") as status:
        runtime = load(bundle, backend, kv_dtype, cache_gib, check)
        runtime.warm_up()
        for name in workload or WORKLOADS:
            status.update(f"Running workload {len(results) + 1}")
            results[name] = run_workload(runtime, name, requests)
    if as_json:
        workloads = {name: asdict(result) for name, result in results.items()}
        print(json.dumps({"backend": runtime.backend_name, "workloads": workloads}, indent=2))
    else:
        Console().print(_table(runtime.backend_name, results))


def _table(backend: str, results: "dict[str, Measurement]") -> "Table":
    from rich import box
    from rich.table import Column, Table

    rows = {
        "Requests": "requests",
        "In flight": "concurrency",
        "Prompt tokens": "prompt_tokens",
        "  from the cache": "cached_tokens",
        "Output tokens": "output_tokens",
        "First token p50, ms": "first_token_ms_p50",
        "First token p99, ms": "first_token_ms_p99",
        "Per token p50, ms": "token_ms_p50",
        "Per token p99, ms": "token_ms_p99",
        "Output tokens/s": "tokens_per_second",
    }
    table = Table(backend, *(Column(name, justify="right") for name in results), box=box.SIMPLE)
    for label, field in rows.items():
        table.add_row(label, *(_number(getattr(result, field)) for result in results.values()))
    table.add_row(
        "Peak cache, MiB", *(_number(r.peak_cache_bytes / 2**20) for r in results.values())
    )
    return table


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.1f}"
