PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q -n 2 --dist worksteal
OLDEST = .venv-oldest
CORE = tests/kernels tests/ops tests/passes tests/semantics tests/frontends tests/released \
	tests/integration/test_values.py tests/test_torch_private.py

.PHONY: demo test test-oldest test-all zoo lint

demo: $(VENV)/installed
	$(BIN)/python -m benchmarks.demo

test: $(VENV)/installed-dev
	$(PYTEST)

test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python -m pytest -q -n 2 --dist worksteal $(CORE)

test-all: $(VENV)/installed-dev
	$(PYTEST) -m ""

zoo: $(VENV)/installed-dev
	$(PYTEST) -m "" tests/integration/test_zoo.py

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

$(OLDEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install -q -e ".[test]" "torch==2.11.*"
	touch $@
