PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# A file at a time, so that a session which many tests of a file share is run once. In the order of
# collection, as xdist would leave for last the files with few tests, and those are the slow ones.
PYTEST := $(BIN)/pytest -n auto --dist=loadfile --no-loadscope-reorder
# What keeps `make test` short enough for two cores.
QUICK := -m 'not slow' -k 'not 4ranks and not 5ranks'
# Else each process compiles the packages and the tests again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: regressions test test-all lint bench

regressions: $(INSTALLED)
	$(BIN)/pytest -n auto suites/regressions

# The first run has fresh ranks for each test. The others are not about that, and reuse theirs.
test: $(INSTALLED)
	$(PYTEST) $(QUICK) --ignore=suites/runtime
	$(PYTEST) $(QUICK) --rank-reuse suites/runtime
	$(PYTEST) $(QUICK) --rank-reuse --rank-backend=threads suites/regressions suites/upstream

test-all:
	$(MAKE) test QUICK=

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
