PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEERS ?= .venv-peers
# Python compiles what it imports, and keeps it; all of JAX and PyTorch would take minutes.
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/python -m pytest

.PHONY: train test test-all lint bench gpu-check

train: $(VENV)/.installed  ## options go in ARGS: make train ARGS="--data pairs.tsv --minutes 5"
	$(BIN)/python train.py $(ARGS)

# Two runs, because tests/ turns XLA's optimisations off and the ladder must check them too.
test: $(VENV)/.installed-dev
	$(PYTEST) tests
	$(PYTEST) parity_tests

test-all: $(VENV)/.installed-dev  ## also the slow tests; they need Chromium and download models
	$(PYTEST) -m "" tests
	$(PYTEST) -m "" parity_tests

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-dev $(PEERS)/.installed  ## hours on two cores; see ARGS=--help
	$(BIN)/python -m benchmarks.side_by_side --peers $(PEERS)/bin/python $(ARGS)

gpu-check:  ## installs nothing: uses the environment if there is one, or else $(PYTHON)
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(PEERS)/.installed: benchmarks/peers/requirements.txt constraints.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --no-compile --constraint constraints.txt --requirement $<
	@touch $@

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[dev]"
	@touch $@ $(VENV)/.installed
