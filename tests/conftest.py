"""Gives a run its scratch folder, and skips the tests whose hardware or TensorRT is absent."""

import os
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

# Tests may import onnxruntime before our packages, which would set this.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Triton reads it when it is imported.
os.environ.setdefault("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))

NEEDS = {
    "gpu": ("no CUDA GPU", torch.cuda.is_available),
    "tensorrt": ("full TensorRT is not installed", lambda: find_spec("tensorrt")),
    "rtx": ("TensorRT-RTX is not installed", lambda: find_spec("tensorrt_rtx")),
    "lean": ("tensorrt-lean is not installed", lambda: find_spec("tensorrt_lean")),
}


def pytest_configure(config):
    # xdist's workers inherit the folder. Set it yourself to keep the models between runs.
    if "CLIKART_TEST_DIR" not in os.environ:
        scratch = tempfile.TemporaryDirectory(prefix="clikart-tests-", ignore_cleanup_errors=True)
        config.add_cleanup(scratch.cleanup)
        os.environ["CLIKART_TEST_DIR"] = scratch.name
    # Tests must not fill the user's caches, nor pass because of what is in them.
    os.environ["CLIKART_CACHE_DIR"] = str(Path(os.environ["CLIKART_TEST_DIR"], "cache"))


def pytest_runtest_setup(item):
    for marker, (reason, present) in NEEDS.items():
        if item.get_closest_marker(marker) and not present():
            pytest.skip(reason)
