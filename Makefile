PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
# The CUDA major version of the NVIDIA driver; empty if there is none.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA.* Version: *\([0-9]*\).*/\1/p')
CUDA := $(if $(filter 12,$(DRIVER)),12,13)
WITH_CUDA := --no-build-isolation --editable '.[cuda$(CUDA),bench]' cupy-cuda$(CUDA)x==14.2.0
CYTHON := $(shell find bridge kernels interop -name '*.pyx' -o -name '*.pxd')
SOURCES := setup.py $(CYTHON) $(wildcard bridge/*.h bridge/include/*.h)
# Each worker, and each process that it starts, opens a CUDA context, and a GPU has room for only so many.
WORKERS := -n auto --maxprocesses 4 --dist worksteal
STAGED := build/staged
# The compiled modules that have a stub.
STUBS := $(wildcard $(patsubst %.pyx,%.pyi,$(filter %.pyx,$(CYTHON))))
COMPILED := $(subst /,.,$(patsubst %.pyi,dlbridge/%,$(STUBS:bridge/%=%)))

.PHONY: demo test lint typecheck sanitize gpu-check generate

demo: $(VENV)/demo $(VENV)/built
	$(BIN)/dlbridge demo

test: $(VENV)/dev $(VENV)/built
	$(BIN)/python -m pytest $(WORKERS) $(ARGS)

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH=$(BIN):$$PATH cython-lint $(CYTHON) $(wildcard tests/*/*.pyx)

# mypy wants the packages nested as they are installed.
typecheck: $(VENV)/dev $(VENV)/built
	rm -rf $(STAGED)
	$(BIN)/python setup.py --quiet build_py --build-lib $(STAGED)
	MYPYPATH=$(STAGED) $(BIN)/mypy -p dlbridge
	MYPYPATH=$(STAGED) $(BIN)/python -m mypy.stubtest $(COMPILED) --mypy-config-file pyproject.toml --concise \
		--ignore-missing-stub --allowlist tests/stubtest_allowlist.txt

sanitize: $(VENV)/dev
	PYTHON=$(BIN)/python sh tests/sanitize.sh

# Uses what $(PYTHON) already has, and no network.
gpu-check: export PYTHONPATH := $(CURDIR)/build/gpu-check
gpu-check:
	$(PYTHON) -c 'import torch; assert torch.cuda.is_available(), "gpu-check needs a GPU and a CUDA build of torch"'
	$(PYTHON) setup.py --quiet build --build-lib build/gpu-check
	$(PYTHON) -m pytest -q $(WORKERS) -m cuda
	$(PYTHON) -m dlbridge bench --device cuda --json build/gpu-check.json

# Rewrites what is generated from the op table and the adapters. The first step makes a new op public.
generate: $(VENV)/dev $(VENV)/built
	$(BIN)/python tests/packaging/op_stubs.py
	$(BIN)/python tests/ops/test_ops_manual.py
	$(BIN)/python tests/exchange/support_table.py

$(VENV)/base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=25.1' 'setuptools>=77' 'Cython>=3.1' 'numpy>=2.1.2'
	$(PIP) --no-build-isolation --editable .
	touch $@

$(VENV)/demo: $(VENV)/base
	$(PIP) --group demo $(if $(DRIVER),$(WITH_CUDA))
	touch $@

# NVRTC and CuPy are tested with no driver too.
$(VENV)/dev: $(VENV)/base
	$(PIP) --group dev $(WITH_CUDA)
	touch $@

$(VENV)/built: $(VENV)/base $(SOURCES)
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@
