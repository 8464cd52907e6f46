"""The serving benchmarks at toy size, so that they cannot rot."""

from benchmarks import host_step, paged_against_concat, structured_output
from tests.gpu_check import ROOT
from tests.support.models import tiny_bundle, tiny_model


def rows(capsys):
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines[1:]]


def test_every_runner_of_the_layout_benchmark_gives_the_same_tokens(capsys):
    paged_against_concat.main(["--model", str(tiny_model()), "--requests", "3"])
    assert [row[-1] for row in rows(capsys)] == ["3 of 3"] * 4


def test_the_host_step_benchmark_runs(capsys):
    host_step.main(["--steps", "64", "--rounds", "1", "--baseline", str(ROOT)])
    assert [row[0] for row in rows(capsys) if float(row[4]) > 0][::2] == ["1", "32", "256"]
    assert host_step.serve_requests(4, 100, 20, "process_time").startswith("| 4 | 100 | 20 | ")


def test_the_structured_output_benchmark_runs(capsys):
    structured_output.main([str(tiny_bundle()), "--batch", "4", "--tokens", "8", "--rounds", "1"])
    assert [row[2][-1] for row in rows(capsys)] == ["%"]
