PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEWEST := 3.15
NEWEST_VENV ?= .venv-$(NEWEST)
# Python compiles what it imports, and keeps it; all of JAX and PyTorch would take minutes.
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/python -m pytest
GPU_COMPILER ?= $(VENV)/gpu-compiler
# The extra for this machine's card, if it has one. CUDA 13 needs driver 580 and capability 7.5.
CUDA = $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, 'NR == 1 && NF == 2 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda" : "cuda12" }')
COMMA := ,

.PHONY: train test test-install test-newest test-all lint tutorial bench gpu-check gpu-compile

train: $(VENV)/.installed  ## options go in ARGS: make train ARGS="--data pairs.tsv --minutes 5"
	$(BIN)/python train.py $(ARGS)

# Two runs, because tests/ turns XLA's optimisations off and the parity tests must check them too.
test: $(VENV)/.installed-dev
	$(PYTEST) tests
	$(PYTEST) parity_tests

test-install: $(VENV)/.installed-dev  ## the wheel alone, with the newest dependencies that it allows
	$(PYTEST) -m slow tests/cli/test_install.py -k wheel

test-newest:  ## on the newest Python; NEWEST_VENV may name an environment that has it
	@test -x $(NEWEST_VENV)/bin/pip \
		|| python$(NEWEST) -m venv $(NEWEST_VENV) 2>/dev/null \
		|| micromamba create --quiet --yes --prefix $(abspath $(NEWEST_VENV)) \
			--channel conda-forge python=$(NEWEST) pip \
		|| { echo "test-newest needs python$(NEWEST) or micromamba on the PATH," \
			"or an environment of Python $(NEWEST) in NEWEST_VENV" >&2; exit 1; }
	@$(NEWEST_VENV)/bin/python --version | grep -qF "Python $(NEWEST)." \
		|| { echo "$(NEWEST_VENV) does not hold Python $(NEWEST);" \
			"name another folder in NEWEST_VENV" >&2; exit 1; }
	$(MAKE) test test-install VENV=$(NEWEST_VENV)

test-all: $(VENV)/.installed-dev  ## also the slow tests; they need Chromium and download models
	$(PYTEST) -m "" tests
	$(PYTEST) -m "" parity_tests
	$(MAKE) test-newest

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

tutorial: $(VENV)/.installed-dev  ## runs the notebook and writes docs/tutorial.md; needs Chromium
	$(BIN)/python docs/render_tutorial.py

bench: $(VENV)/.installed-dev  ## Flax beside PyTorch, in about three minutes; ARGS="--data pairs.tsv"
	$(BIN)/flax-transformer compare --speed $(ARGS)

gpu-check:  ## installs nothing: uses the environment if there is one, or else $(PYTHON)
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check $(ARGS)

gpu-compile: $(VENV)/.installed $(GPU_COMPILER)/.installed  ## needs no GPU, but 1.5 GB; see ARGS=--help
	PYTHONPATH=$(GPU_COMPILER) $(BIN)/python -m benchmarks.gpu_compile $(ARGS)

$(GPU_COMPILER)/.installed: benchmarks/gpu_compiler.txt | $(BIN)/pip
	$(INSTALL) --no-deps --upgrade --target $(GPU_COMPILER) --requirement $<
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".$(if $(CUDA),[$(CUDA)])"
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[dev$(if $(CUDA),$(COMMA)$(CUDA))]"
	@touch $@ $(VENV)/.installed
