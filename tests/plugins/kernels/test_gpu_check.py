"""`make gpu-check`: what it reports, what it refuses, and that a bare host can run it."""

import json
import os
import subprocess
import sys
import time
from functools import partial

import pytest

from clikart_trt.backends import host
from tests import gpu_check
from tests.gpu_check import FAILED, NOT_CHECKED, PASSED, Part

PASSES = "def test_it(): pass\n"
SKIPS = "import pytest\ndef test_other(): pytest.skip('no such device')\n"
ABSENT = "import no_such_package"


def python(name, code, seconds=60):
    return Part(name, [sys.executable, "-c", code], seconds)


def test_a_part_that_fails_or_hangs_does_not_stop_the_others(tmp_path, capsys):
    together = [
        python("fails", "raise SystemExit('the cause')"),
        python("hangs", "import time; time.sleep(600)", seconds=0.2),
        Part("absent", [], 1, missing="TensorRT"),
    ]
    alone, deadline = [partial(python, "works", "print('its last line')")], time.monotonic() + 120
    assert not gpu_check.check(together, alone, deadline, tmp_path, os.environ)
    fails, hangs, absent, why, works, _, _, *summary = capsys.readouterr().out.splitlines()[-10:]
    assert "FAILED" in fails and "the cause" in fails
    assert "TIMED OUT" in hangs
    assert "not checked" in absent and "TensorRT is not installed" in why
    assert "passed" in works and "its last line" in works
    assert summary == [
        "Passed: works",
        "Not checked, in whole or in part: absent",
        "Failed: fails, hangs",
    ]
    assert gpu_check.check(together[2:], alone, deadline, tmp_path, os.environ)


@pytest.mark.parametrize(
    ("modules", "status", "gap"),
    [
        ([PASSES], PASSED, ""),
        ([PASSES + SKIPS], NOT_CHECKED, "1 skipped: no such device"),
        ([""], NOT_CHECKED, "no test ran"),
        ([PASSES, ABSENT], NOT_CHECKED, "collected: ModuleNotFoundError"),
        (["def test_it(): assert 0", ABSENT], FAILED, "collected"),
        (["import atexit, os; atexit.register(os._exit, 99)\n" + PASSES], FAILED, ""),
        (["import os; os._exit(0)"], FAILED, ""),
    ],
    ids=["passes", "skips", "empty", "not-collected", "fails", "sanitizer", "no-report"],
)
def test_tests_pass_only_if_all_of_them_ran(tmp_path, modules, status, gap):
    for index, text in enumerate(modules):
        (tmp_path / f"test_{index}.py").write_text(text)
    part = gpu_check.pytest_part("tests", tmp_path, [str(tmp_path), "-c", os.devnull])
    outcome = gpu_check.run(part, tmp_path, os.environ | gpu_check.ISOLATED)
    assert (outcome.status, len(outcome.gaps)) == (status, bool(gap)), outcome
    assert gap in "".join(outcome.gaps)


@pytest.mark.parametrize(("gaps", "status"), [([], PASSED), (["a peer"], NOT_CHECKED)])
def test_a_benchmark_passes_only_if_all_of_it_ran(tmp_path, gaps, status):
    (tmp_path / "attention.json").write_text(json.dumps({"not_checked": gaps}))
    part = gpu_check.benchmark_parts(tmp_path)[-1](60)._replace(command=["true"])
    outcome = gpu_check.run(part, tmp_path, os.environ)
    assert (outcome.status, outcome.gaps) == (status, gaps)


def test_the_last_part_ends_by_the_deadline(tmp_path, capsys):
    last = [partial(python, "hangs", "import time; time.sleep(600)")]
    assert not gpu_check.check([python("works", "")], last, time.monotonic(), tmp_path, os.environ)
    assert "TIMED OUT" in capsys.readouterr().out


def test_8_minutes_leave_the_last_benchmark_two(tmp_path):
    tests = max(part.seconds for part in gpu_check.correctness_parts(tmp_path))
    generation = gpu_check.benchmark_parts(tmp_path)[0](gpu_check.TOTAL_SECONDS).seconds
    assert tests + generation + 2 * 60 <= gpu_check.TOTAL_SECONDS < 8 * 60


def test_an_old_gpu_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "current_gpu", lambda: host.Gpu("Tesla T4", 75))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--out", str(tmp_path / "out")])
    with pytest.raises(SystemExit, match=r"8\.0 or later.*Tesla T4"):
        gpu_check.main()
    assert not (tmp_path / "out").exists()


def test_a_bare_host_collects_every_test_and_runs_their_cpu_twins(bare_host):
    """One process does both, as collecting imports all that the twins need."""
    twins = ["-o", "python_files=test_*.py cpu_twins.py", "-k", "cpu_twins.py"]
    command = [*gpu_check.PYTEST, *gpu_check.ALL_TESTS, *twins]
    done = subprocess.run(
        command, cwd=gpu_check.ROOT, env=bare_host, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    assert "skipped" not in done.stdout.splitlines()[-1]
