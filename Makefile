PYTHON ?= python3
OUT ?= runs/demo
BIN := .venv/bin
INSTALLED := .venv/.installed

TRL := build/trl-env
VLLM := build/vllm-env

DEVICE ?= cuda
# gpu-check writes into OUT only where the command line or the environment has set it.
REPORT ?= $(if $(filter file,$(origin OUT)),runs,$(OUT))/gpu-check.json
WHEELS := build/offline-wheels
WHEELS_MIB := 50
# With wheels and no .venv, gpu-check uses PYTHON's own packages. OFFLINE=1 or OFFLINE=0 decides it by hand.
OFFLINE ?= $(if $(wildcard $(INSTALLED)),0,$(if $(wildcard $(WHEELS)/*.whl),1,0))
DOWNLOAD := $(PYTHON) -m pip download --quiet --disable-pip-version-check --dest $(WHEELS).partial --only-binary :all: \
	--python-version 3.12 --implementation cp --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64

.PHONY: demo test test-fast lint wheel bench bench-sampling bench-losses bench-vllm gpu-check offline-wheels

demo: $(INSTALLED)
	$(BIN)/worldloop train demo --out $(OUT)

test: $(INSTALLED)
	$(BIN)/python -m tests.system_packages
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-fast: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m "not slow" --quiet

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel:
	PYTHON=$(PYTHON) tests/from_wheel.sh

bench: $(INSTALLED) $(TRL)/.installed
	$(BIN)/python -m benchmarks race $(ARGS)

bench-sampling: $(INSTALLED) $(TRL)/.installed
	$(BIN)/python -m benchmarks race sampling $(ARGS)

bench-losses: $(INSTALLED) $(TRL)/.installed
	$(BIN)/python -m benchmarks losses

bench-vllm: $(INSTALLED) $(VLLM)/.installed
	$(BIN)/python -m benchmarks cluster.vllm_requests

ifeq ($(OFFLINE),1)
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --device $(DEVICE) --report "$(REPORT)" --wheels $(WHEELS) $(ARGS)
else
gpu-check: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu_check --device $(DEVICE) --report "$(REPORT)" $(ARGS)
endif

# The machine has all that transformers 5.18 needs. The release in constraints.txt needs a newer huggingface_hub.
offline-wheels:
	rm -rf $(WHEELS) $(WHEELS).partial
	$(DOWNLOAD) --constraint constraints.txt cachetools cloudpickle httpx2 ijson jsonschema openai phonenumbers pydantic ruamel.yaml
	$(DOWNLOAD) --no-deps transformers==5.18.0
	@bytes=$$(cat $(WHEELS).partial/*.whl | wc -c); echo "The wheels take $$((bytes / 1024)) KiB."; \
	test $$bytes -le $$(($(WHEELS_MIB) * 1024 * 1024)) || { echo "That is more than $(WHEELS_MIB) MiB." >&2; exit 1; }
	mv $(WHEELS).partial $(WHEELS)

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
