PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

ALL_VENV ?= .venv-all
# On Linux, PyPI's torch brings CUDA along. Name a CPU build here, or have pip find one.
FRAMEWORKS ?= torch==2.13.0 torchdata tensorflow-cpu jax
OTHER_VENV ?= $(VENV)

.PHONY: demo test test-all lint bench

demo: $(VENV)/.has-package
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test
	$(BIN)/python -m pytest

lint: $(VENV)/.has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-test
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.has-package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.has-test $(VENV)/.has-lint: $(VENV)/.has-%: $(VENV)/.has-package
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
