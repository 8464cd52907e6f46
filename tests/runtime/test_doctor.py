import json
import os

import pytest

from clikart_builder import build
from clikart_trt import ClikartError
from clikart_trt.backends import host
from clikart_trt.cli import doctor_checks as doctor
from tests.support import cli, double


def test_the_command_reports_every_part_and_runs_the_cpu_backend():
    status, out, _ = cli.run("doctor", "--json")
    findings = {finding["subject"]: finding for finding in json.loads(out)}
    assert findings.keys() >= {"GPU", "NVRTC", *host.BACKENDS}
    assert "built and ran" in findings[host.CPU]["detail"]
    for backend in host.BACKENDS:
        assert findings[backend]["status"] != "failed"
        assert host.installed(backend) or "pip install" in findings[backend]["detail"]
    # A GPU that no installed TensorRT can use is a fault.
    assert status == ("engines" in findings)


@pytest.mark.parametrize("backend", [host.TENSORRT, host.RTX])
def test_the_tiny_model_runs_on_the_double(monkeypatch, backend):
    double.install(monkeypatch)
    finding = doctor.try_backend(backend, build)
    assert (finding.status, finding.detail[:24]) == ("ok", f"{double.VERSION} built and ran")


def crash(*arguments, **options):
    os._exit(134)


def refuse(*arguments, **options):
    raise ClikartError("The logits are wrong.")


def test_a_backend_that_fails_or_crashes_is_a_finding(monkeypatch):
    double.pretend_host(monkeypatch, None, [])
    assert doctor.try_backend(host.CPU, refuse) == (host.CPU, "failed", "The logits are wrong.")
    *_, last = doctor.diagnose(crash)
    assert last.status == "failed"
    assert "crashed" in last.detail


@pytest.mark.parametrize(
    ("sm", "installed", "cuda", "advice"),
    [
        (89, [host.RTX], 13000, []),
        (89, [host.RTX], 12080, ["CUDA 12.8. Install release 580"]),
        (89, [], 13000, ["pip install 'tensorrt-rtx>"]),
        (90, [host.RTX], 13000, ["pip install 'tensorrt>"]),
        (None, [host.RTX], 13000, ["Install a CUDA 13 build of torch"]),
    ],
)
def test_it_says_what_a_gpu_host_lacks(monkeypatch, sm, installed, cuda, advice):
    double.pretend_host(monkeypatch, sm, installed)
    monkeypatch.setattr(host, "driver_version", lambda: cuda)
    faults = [finding.detail for finding in doctor.check_gpu() if finding.status == "failed"]
    assert all(words in fault for words, fault in zip(advice, faults, strict=True))
