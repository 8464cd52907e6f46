"""Times append plus attention for one layer, for us and for each peer, under CUDA graphs."""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import time
from collections import Counter
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

from benchmarks.attention import report
from benchmarks.attention.cases import full_cases, toy_cases
from benchmarks.attention.measure import OURS, OURS_FP8, describe, measure, summary_of
from benchmarks.attention.peers import PEERS, WIDE_PEERS
from benchmarks.attention.planner import planner_times
from benchmarks.gpu_options import parse_options


class Worker:
    """Measures in another process, which is replaced when a contender crashes or hangs it."""

    def __init__(self, device: str, seconds: float) -> None:
        self._device = device
        self._share = seconds / 3  # some peers compile for each shape, and must not use it all
        self._spent = Counter()
        self._start()

    def _start(self) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process = self.pool.submit(os.getpid).result()

    def measure(self, contender: str, case) -> dict:
        if contender in PEERS and self._spent[contender] > self._share:
            return {"error": "its share of --seconds spent"}
        start = time.monotonic()
        try:
            return self.pool.submit(measure, contender, case, self._device).result(self._share)
        except Exception as error:
            if not isinstance(error, BrokenExecutor):
                os.kill(self._process, signal.SIGKILL)
            self.pool.shutdown()
            self._start()
            return {"error": summary_of(error)}
        finally:
            self._spent[contender] += time.monotonic() - start


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.attention", description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose goal or name has this text")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    options = parse_options(parser, "attention")

    deadline = time.monotonic() + options.seconds
    device, cases = ("cpu", toy_cases()) if options.toy else ("cuda", full_cases())
    cases = [case for case in cases if options.only in f"{case.key} {case.name}"]
    worker = Worker(device, options.seconds)
    found = worker.pool.submit(describe, device).result()
    print(f"GPU: {found['gpu']}; copies {found['copy_bytes_per_second'] / 1e9:.0f} GB/s")

    found["planner_us"] = planner_times(1 if options.toy else 20)
    out, rows = options.out, []

    def save() -> None:
        not_run = [case.name for case in cases[len(rows) :]]
        found.update(report.summarize(rows), rows=rows, not_run=not_run)
        found["not_checked"] = report.not_checked(rows, len(cases))
        out.write_text(json.dumps(found, indent=1) + "\n")

    save()
    for case in cases:
        if time.monotonic() > deadline:
            break
        others = {"fp8": [OURS_FP8], "wide_decode": WIDE_PEERS}.get(case.key, options.peers)
        contenders = [OURS, *others]
        results = {
            part: {name: worker.measure(name, part) for name in contenders}
            for part in (case, *case.parts)
        }
        rows.append(report.make_row(case, results, found["copy_bytes_per_second"]))
        save()  # a run that is stopped keeps what it has measured
        print(report.format_row(rows[-1]), flush=True)
    worker.pool.shutdown()

    report.draw_chart(found, out.with_suffix(".png"))
    print(f"{len(rows)} of {len(cases)} cases are in {out}\n{report.format_summary(found)}")
    ours = [row["results"].get(name, {}) for row in rows for name in (OURS, OURS_FP8)]
    return any("error" in result for result in ours)


if __name__ == "__main__":
    sys.exit(main())
