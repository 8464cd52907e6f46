"""Times what a user waits for, through the command line and through Python.

    python -m benchmarks.commands [MODEL] [flags of `clikart-trt build`]

The model is downloaded first, and the caches of exports and kernels start empty. The model
"1b-shaped" is made of random weights instead.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from rich.console import Console
from rich.table import Table

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = list(range(100, 132))
LLAMA_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}


def command(*arguments: str) -> tuple[str, str, str]:
    """One fresh process's wall time, CPU time and peak memory."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return f"{wall:.2f}", f"{cpu:.2f}", f"{usage.ru_maxrss * 1024 / 1e9:.2f}"


def call(work: Callable[[], object]) -> tuple[str, str]:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return f"{time.perf_counter() - wall:.2f}", f"{time.process_time() - cpu:.2f}"


def time_commands(table: Table, model: str, flags: list[str], bundle: str) -> None:
    ids = ",".join(map(str, PROMPT))
    other = ["build", model, "-o", f"{bundle}-2", *flags, "--past-len=1000"]
    ranges = {
        "build for another past": other,
        "build for another batch too": [*other, "--batch=32"],
    }
    for name, arguments in {
        "--help": ["--help"],
        "build, with the export": ["build", model, "-o", bundle, *flags],
        **({} if any(flag.startswith(("--past-len", "--batch")) for flag in flags) else ranges),
        "inspect MODEL": ["inspect", model],
        "inspect BUNDLE": ["inspect", bundle],
        "generate, to the first token": ["generate", bundle, "--token-ids", ids, "--max-tokens=1"],
        "verify": ["verify", bundle],
    }.items():
        table.add_row(f"clikart-trt {name}", *command("-m", "clikart_trt", *arguments))


def time_calls(table: Table, model: str, bundle: str) -> None:
    """Imports are left out, as a program pays for them once."""
    from clikart_builder.inspection import describe
    from clikart_builder.verification import verify
    from clikart_trt import Runtime
    from clikart_trt.bundle import Bundle

    table.add_row("Bundle.check (hash every file)", *call(Bundle.open(bundle).check))
    loaded: list[Runtime] = []
    table.add_row("Runtime.load", *call(lambda: loaded.append(Runtime.load(bundle))))
    handle = loaded[0].cache.add_sequence()
    table.add_row("first Runtime.step", *call(lambda: loaded.pop().step([handle], [PROMPT]).cpu()))
    table.add_row("describe(MODEL)", *call(lambda: describe(model)))
    table.add_row("verify(quick=True)", *call(lambda: verify(bundle, quick=True)))
    table.add_row("verify()", *call(lambda: verify(bundle)))


def write_1b_shaped(folder: str) -> None:
    from transformers import AutoModelForCausalLM, LlamaConfig

    model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_1B), dtype="bfloat16")
    model.save_pretrained(folder)


def main(model: str = DEFAULT_MODEL, *flags: str) -> None:
    table = Table("", "Wall s", "CPU s", "Peak GB", title=" ".join([model, *flags]))
    with tempfile.TemporaryDirectory() as scratch:
        # In a process of its own: a child's peak memory starts from its parent's.
        fetch = "from clikart_builder.sources.find import resolve as fetch"
        if model == "1b-shaped":
            model = str(Path(scratch, "model"))
            fetch = "from benchmarks.commands import write_1b_shaped as fetch"
        command("-c", f"import sys; {fetch}; fetch(sys.argv[1])", model)
        os.environ["CLIKART_CACHE_DIR"] = scratch
        bundle = str(Path(scratch, "bundle"))
        time_commands(table, model, list(flags), bundle)
        time_calls(table, model, bundle)
    Console().print(table)


if __name__ == "__main__":
    main(*sys.argv[1:])
