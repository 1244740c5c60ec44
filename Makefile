PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

ALL_VENV ?= .venv-all
ALL_PYTHON ?= $(PYTHON)
# On Linux, the usual torch brings CUDA along. Set PIP_FIND_LINKS to where a CPU build is.
FRAMEWORKS ?= torch==2.13.0 torchdata lightning accelerate transformers "tensorflow-cpu>=2.22" jax

DOCS_VENV ?= .venv-docs
DOCS_TOOLS = "mkdocs>=1.6,<2" "mkdocs-material>=9.6,<10" "mkdocstrings[python]>=0.30" ruff

# How to install into the environment of a rule's target. CI gives uv, which is faster.
INSTALL ?= $(@D)/bin/python -m pip install --quiet
BUILD = pyproject.toml hatch_build.py
KERNEL = $(wildcard chunkflow/kernel/*.[ch])

.PHONY: demo test test-all test-twin test-sanitized lint docs bench

demo: $(VENV)/.has-kernel
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test $(VENV)/.has-kernel
	$(BIN)/python -m pytest -m "not slow" --numprocesses auto --maxprocesses 8 --dist loadfile --cov $(ARGS)

test-all: $(ALL_VENV)/.has-frameworks $(VENV)/.has-test $(VENV)/.has-kernel build/azurite/.installed
	CHUNKFLOW_OTHER_PYTHON=$(abspath $(BIN))/python $(ALL_VENV)/bin/python -m pytest --no-skips $(ARGS)

test-twin: $(VENV)/.has-test
	CHUNKFLOW_KERNEL=numpy $(BIN)/python -m pytest -m "not extras" tests/batches tests/reading $(ARGS)

test-sanitized: $(VENV)/.has-test
	.ci/sanitize $(BIN)/python

lint: $(VENV)/.has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(DOCS_VENV)/.has-docs
	PATH="$(abspath $(DOCS_VENV))/bin:$$PATH" mkdocs build --strict

bench: $(VENV)/.has-bench $(VENV)/.has-kernel
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.has-package: $(BUILD)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@ $(@D)/.has-kernel

# Any editable install compiles the kernel into the checkout, for all environments.
$(VENV)/.has-kernel: $(KERNEL) | $(VENV)/.has-package
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

$(VENV)/.has-test $(VENV)/.has-lint $(VENV)/.has-bench: $(VENV)/.has-%: $(VENV)/.has-package
	$(INSTALL) --editable ".[$*]"
	touch $@

# TensorFlow holds h5py back, so the frameworks have an environment of their own.
$(ALL_VENV)/.has-frameworks: $(BUILD)
	$(ALL_PYTHON) -m venv $(ALL_VENV)
	PIP_COMPILE=false $(INSTALL) --editable ".[test,services]" $(FRAMEWORKS)
	touch $@

# The docstrings are read from the source, so the site needs none of the package's dependencies.
$(DOCS_VENV)/.has-docs: Makefile
	$(PYTHON) -m venv $(DOCS_VENV)
	$(INSTALL) $(DOCS_TOOLS)
	touch $@

build/uv/bin/uv:
	$(PYTHON) -m venv build/uv
	build/uv/bin/python -m pip install --quiet "uv>=0.11"

# Azure's emulator, which needs Node.js.
build/azurite/.installed:
	npm install --prefix $(@D) --ignore-scripts --no-audit --no-fund --loglevel error azurite@3.35.0
	touch $@
