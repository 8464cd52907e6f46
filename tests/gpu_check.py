"""Everything that needs a GPU, in under 8 minutes, from a checkout with nothing installed.

The tests run side by side, and then each benchmark has the GPU to itself. Each part has its own
process, time limit and log, so one that fails or hangs does not stop the others. A part passes
only if all of it ran.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
SOURCES = [str(ROOT / folder) for folder in (".", "plugins", "builder")]
KERNEL_TESTS = "tests/plugins/kernels"
# These run apart, as Triton takes long to compile.
RECURRENT_TESTS = f"{KERNEL_TESTS}/test_recurrent.py"
EXPERT_TESTS = f"{KERNEL_TESTS}/test_experts.py"
SAMPLING_TESTS = "tests/runtime/generation/test_sampling.py"
# The server's tests need no GPU, and import packages that a GPU host may lack.
ALL_TESTS = ["tests", "--ignore", "tests/runtime/server"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "-rfE"]
ISOLATED = {"HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
TEST_SECONDS = 200
GENERATION_SECONDS = 130
TOTAL_SECONDS = 465  # the attention benchmark gets what the others leave
PASSED, NOT_CHECKED, FAILED, TIMED_OUT = "passed", "not checked", "FAILED", "TIMED OUT"


class Part(NamedTuple):
    name: str
    command: list[str]
    seconds: float
    judge: Callable[[int], tuple[bool, list[str]]] = lambda code: (code != 0, [])
    """From the exit code: whether it failed, and what of it did not run."""
    missing: str = ""
    """What it needs and this host lacks."""


class Outcome(NamedTuple):
    part: Part
    status: str
    seconds: float
    lines: list[str]
    gaps: list[str]


def judge_tests(report, code):
    if not report.exists():
        return True, []
    found = ElementTree.parse(report)
    gaps, failed = [], False
    for case in found.iter("testcase"):
        for problem in case.findall("failure") + case.findall("error"):
            if problem.get("message") == "collection failure":
                cause = problem.text.strip().splitlines()[-1].removeprefix("E").strip()
                gaps.append(f"{case.get('name')} could not be collected: {cause}")
            else:
                failed = True
    # Any other bad exit code is a crash, or the sanitizer's.
    expected = 1 if gaps else 0 if found.find(".//testcase") is not None else 5
    skips = Counter(skipped.get("message") for skipped in found.iter("skipped"))
    gaps += [f"{count} skipped: {reason}" for reason, count in skips.items()]
    return failed or code != expected, gaps + ["no test ran"] * (expected == 5)


def pytest_part(name, logs, arguments, *, under=(), missing=""):
    report = logs / f"{name.replace(' ', '-')}.xml"
    report.unlink(missing_ok=True)
    options = ["--continue-on-collection-errors", f"--junitxml={report}"]
    command = [*under, *PYTEST, *options, *arguments]
    return Part(name, command, TEST_SECONDS, partial(judge_tests, report), missing)


def sanitized(tool, logs, cases):
    # It counts the driver's "no such symbol" answers to cuda-bindings as errors, so those are off.
    # Our own calls raise when they fail. Its exit code is none of pytest's.
    options = ["--tool", tool, "--error-exitcode", "99", "--report-api-errors", "no"]
    for kernel in ("attention", "append", "feed", "summarize", "draw"):
        options += ["--kernel-name", f"kne={kernel}"]
    options += ["--launch-timeout", "0"]  # importing torch from a cold disk may outlast its default
    cases = f"(test_attention.py and {cases}) or (references_tokens and 9001)"
    tests = [f"{KERNEL_TESTS}/test_attention.py", SAMPLING_TESTS, "-m", "gpu", "-k", cases]
    # Each tensor gets its own allocation, or an overrun would land in torch's pool unseen.
    program = shutil.which("compute-sanitizer")
    under = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", program, *options]
    return pytest_part(
        tool, logs, tests, under=under, missing="" if program else "compute-sanitizer"
    )


def correctness_parts(logs):
    others = [*ALL_TESTS, "--ignore", KERNEL_TESTS, "-m"]
    apart = ["--ignore", RECURRENT_TESTS, "--ignore", EXPERT_TESTS]
    missing = "" if find_spec("tensorrt") or find_spec("tensorrt_rtx") else "TensorRT"
    return [
        pytest_part("kernel tests", logs, [KERNEL_TESTS, *apart, "-m", "gpu"]),
        pytest_part("recurrent kernels", logs, [RECURRENT_TESTS, "-m", "gpu"]),
        pytest_part("expert kernels", logs, [EXPERT_TESTS, "-m", "gpu"]),
        sanitized("memcheck", logs, "not fill_the_gpu"),
        sanitized("racecheck", logs, "(gqa or mqa or rotary or long_seq) and not fill_the_gpu"),
        pytest_part("plugin and runtime", logs, [*others, "gpu and not tensorrt and not rtx"]),
        pytest_part("TensorRT", logs, [*others, "tensorrt or (gpu and rtx)"], missing=missing),
    ]


def benchmark_part(name, folder, seconds, *, starts):
    """`starts` is the share of its time in which it may start a measurement."""
    out = folder / f"{name}.json"
    options = ["--seconds", str(seconds * starts), "--out", str(out)]

    def judge(code):
        return code != 0, [] if code else json.loads(out.read_text())["not_checked"]

    return Part(name, [sys.executable, "-m", f"benchmarks.{name}", *options], seconds, judge)


def benchmark_parts(folder):
    """Each is made from the seconds that are left."""
    return [
        lambda left: benchmark_part(
            "generation", folder, min(left, GENERATION_SECONDS), starts=0.5
        ),
        lambda left: benchmark_part("sampling", folder, min(left / 3, 45), starts=0.6),
        lambda left: benchmark_part("recurrent", folder, min(left / 3, 60), starts=0.6),
        lambda left: benchmark_part("experts", folder, min(left / 3, 45), starts=0.6),
        # A case that starts just in time may still take a peer's whole share, a third.
        partial(benchmark_part, "attention", folder, starts=0.68),
    ]


def run(part, logs, environment):
    if part.missing:
        return Outcome(part, NOT_CHECKED, 0, [""], [f"{part.missing} is not installed"])
    path = logs / f"{part.name.replace(' ', '-')}.log"
    start = time.monotonic()
    with path.open("w") as log:
        process = subprocess.Popen(
            part.command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            failed, gaps = part.judge(process.wait(part.seconds))
            status = FAILED if failed else NOT_CHECKED if gaps else PASSED
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            status, gaps = TIMED_OUT, []
    lines = path.read_text(errors="replace").strip().splitlines() or [""]
    return Outcome(part, status, time.monotonic() - start, lines, gaps)


def check(together, alone, deadline, logs, environment):
    """Prints what went wrong, the benchmarks' reports and a summary. False if a part failed.

    Each of `alone` takes the seconds that remain until `deadline`, on the monotonic clock.
    """
    with ThreadPoolExecutor(len(together)) as pool:
        outcomes = list(pool.map(lambda part: run(part, logs, environment), together))
    outcomes += [run(make(deadline - time.monotonic()), logs, environment) for make in alone]

    for index, (part, status, _, lines, _) in enumerate(outcomes):
        if index >= len(together) or status in (FAILED, TIMED_OUT):
            shown = lines[-50 if index >= len(together) else -15 :]
            print(f"--- {part.name}", *(line[:140] for line in shown), "", sep="\n")
    for part, status, seconds, lines, gaps in outcomes:
        print(f"{part.name:<20}{status:<13}{seconds:4.0f} s  {lines[-1][:100]}".rstrip())
        for gap in gaps:
            print(f"    not checked: {gap[:160]}")

    def names(*statuses):
        return ", ".join(each.part.name for each in outcomes if each.status in statuses) or "none"

    print(f"\nThe logs are in {logs}")
    print(f"Passed: {names(PASSED)}")
    print(f"Not checked, in whole or in part: {names(NOT_CHECKED)}")
    print(f"Failed: {names(FAILED, TIMED_OUT)}")
    return all(each.status in (PASSED, NOT_CHECKED) for each in outcomes)


def require_gpu():
    from clikart_plugins.cuda.targets import OLDEST_ARCHITECTURE
    from clikart_trt.backends import host

    gpu = host.current_gpu()
    if gpu is None:
        sys.exit("gpu-check needs a CUDA GPU, and torch sees none. `make test` needs no GPU.")
    if gpu.sm < OLDEST_ARCHITECTURE:
        sys.exit(f"Nothing was checked. {host.obstacle(host.TENSORRT)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out",
        type=Path,
        help="a folder for the logs and the benchmarks' results, which otherwise go to a temporary "
        "folder and to benchmarks/results",
    )
    out = parser.parse_args().out
    deadline = time.monotonic() + TOTAL_SECONDS
    sys.path[:0] = SOURCES
    require_gpu()
    logs = out.resolve() if out else Path(tempfile.mkdtemp(prefix="clikart-gpu-check-"))
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [*SOURCES, os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            **ISOLATED,
            "CLIKART_TEST_DIR": scratch,  # the parts share compiled kernels and tiny models
            "CLIKART_CACHE_DIR": str(Path(scratch, "cache")),
        }
        benchmarks = benchmark_parts(logs if out else ROOT / "benchmarks/results")
        sys.exit(not check(correctness_parts(logs), benchmarks, deadline, logs, environment))


if __name__ == "__main__":
    main()
