"""The attention benchmark at toy size, so that it cannot rot."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.attention import measure, report
from benchmarks.attention.cases import GOALS, full_cases, toy_cases

ROOT = Path(__file__).parents[3]


def test_a_toy_run_on_a_bare_host_checks_times_and_reports_every_goal(tmp_path, bare_host):
    out = tmp_path / "attention.json"
    command = [sys.executable, "-m", "benchmarks.attention", "--toy", "--out", out]
    printed = subprocess.check_output(command, cwd=ROOT, env=bare_host, text=True)

    found = json.loads(out.read_text())
    assert found["gpu"].startswith("none")
    assert list(found["ratios"]) == list(GOALS) and all(found["ratios"].values())
    assert all(found["planner_us"].values())
    results = found["rows"][1]["results"]
    assert "us" in results["flash-sdpa"] and "us" in results["flex-paged"]
    assert "error" in results["cudnn-sdpa"]  # it cannot run on the CPU, and the run went on
    assert any(gap.startswith("cudnn-sdpa missed") for gap in found["not_checked"])
    assert "worst row" in printed
    assert out.with_suffix(".png").stat().st_size


def test_a_wrong_output_is_not_timed(monkeypatch):
    monkeypatch.setitem(measure.PEERS, "wrong", lambda problem: lambda copy: problem.q)
    assert measure.measure("wrong", toy_cases()[1], "cpu")["error"].startswith("wrong by")


def test_a_failure_while_timing_gives_up_the_process(monkeypatch):
    def fail(*_):
        raise RuntimeError("the capture was invalidated")

    monkeypatch.setattr(measure, "time_calls", fail)
    with pytest.raises(RuntimeError, match="capture"):
        measure.measure("flash-sdpa", toy_cases()[1], "cpu")


def test_a_mixed_step_is_compared_with_two_calls_where_those_are_faster():
    case = toy_cases()[-1]
    chunk, decodes = case.parts
    results = {
        case: {"ours": {"us": 10}, "a": {"us": 30}, "b": {"error": "no"}},
        chunk: {"ours": {"us": 1}, "a": {"us": 9}, "b": {"us": 5}},
        decodes: {"ours": {"us": 1}, "a": {"us": 7}, "b": {"us": 8}},
    }
    row = report.make_row(case, results, 1e12)
    assert (row["best_peer"], row["ratio"]) == ("two-calls", 1.2)


def test_cases_and_peers_that_did_not_run_are_not_checked():
    rows = [{"results": {"ours": {"us": 1}, "peer": {"error": why}}} for why in ("old", "absent")]
    assert report.not_checked(rows, 5) == [
        "3 of 5 cases were not started",
        "peer missed 2 of 2 cases, last with absent",
    ]
    assert report.not_checked([{"results": {"ours": {"us": 1}}}], 1) == []


def test_the_cases_are_what_their_goals_say():
    for case in full_cases():
        if case.key in ("decode_bandwidth", "fp8"):
            assert case.kv_bytes >= 256 << 20
        if case.key == "decode_short":
            assert len(case.past) <= 8 and max(case.past) < 1024
