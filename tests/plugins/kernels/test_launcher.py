"""The driver calls, through the real cuda-bindings, against a test double of the driver."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
from threading import Thread
from clikart_plugins.errors import ClikartError
from clikart_plugins.cuda.launcher import cuda_launcher
from clikart_plugins.cuda.targets import TARGETS
from clikart_plugins.ops.attention.kernel import Args
from clikart_plugins.ops.attention.variant import choose_variant

launcher = cuda_launcher(0)
assert launcher.target == TARGETS[90]
variant = choose_variant(launcher.target, 256)
assert variant.shared_bytes > 48 << 10
launcher.load(variant.source, "append", threads=128)((5, 2), Args(q=1 << 40), 0)
attend = launcher.load(variant.source, "attention", threads=128, shared_bytes=variant.shared_bytes)
thread = Thread(target=attend, args=((8, 33), Args(q=256), 1 << 45))
thread.start()
thread.join()
try:
    cuda_launcher(1)
except ClikartError as error:
    print(error)
"""


def test_loads_and_launches_from_any_thread_and_refuses_an_old_gpu(tmp_path):
    source, driver = Path(__file__).with_name("driver_double.cpp"), tmp_path / "libcuda.so.1"
    link = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["g++", *link, source, "-o", driver], check=True)
    paths = {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output(
        [sys.executable, "-c", SCRIPT], env=os.environ | paths, text=True
    )
    append, attention, refusal = output.splitlines()
    assert append == f"append [5 2 1] [128 1 1] stream 0 q {1 << 40}"
    assert attention == f"attention [8 33 1] [128 1 1] stream {1 << 45} q 256"
    assert "compute capability 8.0 or later, and this GPU has 7.5" in refusal
