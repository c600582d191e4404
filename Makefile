PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# A file at a time, so that a session which many tests of a file share is run once. In the order of
# collection, as xdist would leave for last the files with few tests, and those are the slow ones.
PYTEST := $(BIN)/pytest -n auto --dist=loadfile --no-loadscope-reorder
# What keeps `make test` short enough for two cores.
QUICK := -m 'not slow'
CASES := suites/regressions suites/upstream
# Else each process compiles the packages and the tests again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: regressions test test-harness test-runtime test-all lint bench

regressions: $(INSTALLED)
	$(BIN)/pytest -n auto suites/regressions

# Two at once, as many of the harness's tests wait for a timeout and leave their core idle.
test: $(INSTALLED)
	$(MAKE) --jobs=2 --keep-going test-harness test-runtime

test-harness: $(INSTALLED)
	$(PYTEST) $(QUICK) $(addprefix --ignore=,suites/runtime $(CASES))

# These are not about starting ranks, so they reuse theirs.
test-runtime: $(INSTALLED)
	$(PYTEST) $(QUICK) --rank-reuse $(CASES) suites/runtime
	$(PYTEST) $(QUICK) --rank-reuse --rank-backend=threads $(CASES)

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
