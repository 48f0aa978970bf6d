PYTHON ?= python3
BIN := .venv/bin
# How many random programs `make soak` runs, and the first seed.
SOAK_PROGRAMS ?= 5000:0

# The tests start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench soak

demo: .venv/with-demo
	$(BIN)/python examples/quantize_colors.py

test: .venv/with-test
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(ARGS)

lint: .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/with-bench
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.everyday
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.estimators

soak: .venv/with-test
	SOAK_OPS=10000000 $(BIN)/python -m pytest tests/dispatch/test_stress.py --timeout=0
	SOAK_PROGRAMS=$(SOAK_PROGRAMS) $(BIN)/python -m pytest tests/compiler/test_differential.py --timeout=0

EXTRAS_demo := jit,examples
EXTRAS_test := test
EXTRAS_lint := lint,jit,io,dask
EXTRAS_bench := bench

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS_$*)]"
	touch $@
