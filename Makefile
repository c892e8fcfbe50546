PYTHON ?= python3
OUT ?= runs/demo
BIN := .venv/bin
INSTALLED := .venv/.installed

TRL := build/trl-env
VLLM := build/vllm-env

.PHONY: demo test lint wheel bench bench-losses bench-vllm

demo: $(INSTALLED)
	$(BIN)/worldloop train demo --out $(OUT)

test: $(INSTALLED)
	$(BIN)/python -m tests.system_packages
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel:
	PYTHON=$(PYTHON) tests/from_wheel.sh

bench: $(INSTALLED) $(TRL)/.installed
	$(BIN)/python -m benchmarks.race $(ARGS)

bench-losses: $(INSTALLED) $(TRL)/.installed
	$(BIN)/python -m benchmarks.losses

bench-vllm: $(INSTALLED) $(VLLM)/.installed
	$(BIN)/python -m benchmarks.cluster.vllm_requests

$(VLLM)/.installed:
	test -x $(VLLM)/bin/pip || $(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/python -m pip install --no-compile --disable-pip-version-check vllm==0.35.0
	touch $@

$(TRL)/.installed: benchmarks/race/requirements.txt constraints.txt
	test -x $(TRL)/bin/pip || $(PYTHON) -m venv $(TRL)
	$(TRL)/bin/python -m pip install --disable-pip-version-check --constraint constraints.txt --requirement $<
	touch $@

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "worldloop needs Python 3.11 or later: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	touch $@
