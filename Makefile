PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# A file at a time, so that a session which many tests of a file share is run once.
PYTEST := $(BIN)/pytest -n auto --dist=loadfile

.PHONY: regressions test lint bench

regressions: $(INSTALLED)
	$(BIN)/pytest -n auto suites/regressions

test: $(INSTALLED)
	$(PYTEST)
	$(PYTEST) --rank-backend=threads suites/regressions suites/upstream

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/check_cpp.py

bench: $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --requirement configs/torchrec.txt
	$(BIN)/python -m benchmarks

$(INSTALLED): pyproject.toml configs/constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint configs/constraints.txt --editable '.[dev]'
	touch $@
