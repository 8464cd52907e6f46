"""What a deployment imports: specs, the KV cache and the runtime."""

import os
import sys

import lazy_loader

# onnxruntime's wheels report to Microsoft, unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# On the CPU, torch and onnxruntime take turns in every layer, so torch's idle threads must sleep
# and not spin. OpenMP reads this once, when torch loads.
if "torch" not in sys.modules:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# The stub's names load on first use: torch takes seconds, and `clikart-trt --help` must not wait.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
