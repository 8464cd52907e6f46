"""What `make` installs on each kind of host, with stand-ins for nvidia-smi, Python and pip."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def make(folder, capabilities, *arguments):
    """Its exit code, and its output with each call of the venv's Python."""
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, folder)
    programs = {
        "nvidia-smi": f"printf '{capabilities}'",
        ".venv/bin/python": 'echo "python $*, seeing ${CUDA_VISIBLE_DEVICES-all} GPUs"',
    }
    (folder / ".venv/bin").mkdir(parents=True)
    for name, text in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    environment = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    command = ["make", "--silent", "demo", *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("capabilities", "extra"),
    [
        ("", "rtx"),
        ("NVIDIA-SMI has failed", "rtx"),
        (r"8.0\n", "tensorrt"),
        (r"7.5\n12.0\n", "tensorrt"),
    ],
)
def test_every_host_gets_the_tested_torch(tmp_path, capabilities, extra):
    code, output = make(tmp_path, capabilities)
    assert code == 0 and f"--constraint constraints.txt --editable .[{extra}]" in output
    assert re.search(r"^torch==[\d.]+$", (ROOT / "constraints.txt").read_text(), re.MULTILINE)


def test_an_old_gpu_is_refused_before_any_download(tmp_path):
    code, output = make(tmp_path, r"7.5\n")
    assert code and "pip" not in output
    assert "8.0 or later" in output and "7.5" in output and "GPU=no" in output


def test_an_old_gpu_can_be_left_out(tmp_path):
    code, output = make(tmp_path, r"7.5\n", "GPU=no")
    assert code == 0 and ".[rtx]" in output
    assert "demo.py out/smollm2, seeing  GPUs" in output
