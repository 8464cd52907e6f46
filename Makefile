# Each target works alone on a fresh clone: it makes .venv and installs what suits the host.
PYTHON ?= python3
BIN := .venv/bin
JOBS ?= $(shell nproc)

# The highest compute capability of the host's GPUs, if any. `make GPU=no` leaves them out.
ifeq ($(GPU),no)
export CUDA_VISIBLE_DEVICES :=
else
CAPABILITY := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
	| grep -E '^[0-9]+\.[0-9]+$$' | sort -n | tail -1)
endif
OLD_GPU := A GPU must have compute capability 8.0 or later, and this host has $(CAPABILITY). \
	To use the CPU backend, add GPU=no, as in `make demo GPU=no`

# Full TensorRT needs a GPU even to build. TensorRT-RTX builds anywhere.
TENSORRT ?= $(if $(CAPABILITY),tensorrt,rtx)
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

# onnxruntime's wheel otherwise reports to its makers.
export ORT_DISABLE_TELEMETRY ?= 1

.PHONY: install demo test lint gpu-check

install: .venv/dev.stamp

demo: .venv/core.stamp
	$(BIN)/python samples/demo.py out/smollm2

test: .venv/dev.stamp
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(JOBS) --maxprocesses 8 --dist worksteal $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With the host's own Python and packages, so that it also runs offline.
gpu-check:
	$(PYTHON) tests/gpu_check.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/core.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(if $(filter 3.% 5.% 6.% 7.%,$(CAPABILITY)),$(error $(OLD_GPU)))
	$(INSTALL) --editable '.[$(TENSORRT)]'
	@touch $@

.venv/dev.stamp: .venv/core.stamp
	$(INSTALL) --editable '.[$(TENSORRT),dev]'
	@touch $@
