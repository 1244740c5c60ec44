PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

ALL_VENV ?= .venv-all
ALL_PYTHON ?= $(PYTHON)
# On Linux, the usual torch brings CUDA along. Set PIP_FIND_LINKS to where a CPU build is.
FRAMEWORKS ?= torch==2.13.0 torchdata tensorflow-cpu jax

DOCS_VENV ?= .venv-docs
DOCS_TOOLS = "mkdocs>=1.6,<2" "mkdocs-material>=9.6,<10" "mkdocstrings[python]>=0.30" ruff

.PHONY: demo test test-all lint docs bench

demo: $(VENV)/.has-package
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -m "not slow" --numprocesses auto --maxprocesses 8 --dist loadfile --cov $(ARGS)

test-all: $(ALL_VENV)/.has-frameworks $(VENV)/.has-test build/azurite/.installed
	CHUNKFLOW_OTHER_PYTHON=$(abspath $(BIN))/python $(ALL_VENV)/bin/python -m pytest --no-skips $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(DOCS_VENV)/.has-docs
	PATH="$(abspath $(DOCS_VENV))/bin:$$PATH" mkdocs build --strict

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.has-package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.has-test $(VENV)/.has-lint $(VENV)/.has-bench: $(VENV)/.has-%: $(VENV)/.has-package
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

# TensorFlow holds h5py back, so the frameworks have an environment of their own.
$(ALL_VENV)/.has-frameworks: pyproject.toml
	$(ALL_PYTHON) -m venv $(ALL_VENV)
	$(ALL_VENV)/bin/python -m pip install --quiet --no-compile --editable ".[test,services]" $(FRAMEWORKS)
	touch $@

# The docstrings are read from the source, so the site needs none of the package's dependencies.
$(DOCS_VENV)/.has-docs: Makefile
	$(PYTHON) -m venv $(DOCS_VENV)
	$(DOCS_VENV)/bin/python -m pip install --quiet $(DOCS_TOOLS)
	touch $@

# Azure's emulator, which needs Node.js.
build/azurite/.installed:
	npm install --prefix $(@D) --ignore-scripts --no-audit --no-fund --loglevel error azurite@3.35.0
	touch $@
