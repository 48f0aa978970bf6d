PYTHON ?= python3
BIN := .venv/bin
# How many random programs `make soak` runs, and the first seed.
SOAK_PROGRAMS ?= 5000:0
SOAK_ARRAY_PROGRAMS ?= 100:0
# The tests that `make sanitize` runs.
CORE_TESTS ?= tests/native tests/tensor tests/compiler/test_every_ufunc.py tests/compiler/test_differential.py
NATIVE := parallel_device/_native

# The tests start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test slow-tests lint bench soak sanitize numpy-tests

demo: .venv/with-demo .venv/core
	$(BIN)/python examples/quantize_colors.py

test: .venv/with-test .venv/core
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal $(ARGS)

slow-tests:
	$(MAKE) test ARGS="-m slow $(ARGS)"

lint: .venv/with-lint .venv/core
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PATH="$(BIN):$$PATH" cython-lint $(NATIVE)
# Of a .pxi file, cython-lint checks only the layout. It parses them once they are joined into a .pyx file.
	mkdir -p build && cat $(NATIVE)/*.pxi > build/joined.pyx
	$(BIN)/cython-lint --no-pycodestyle build/joined.pyx
	$(BIN)/python -m mypy.stubtest parallel_device._native.core --mypy-config-file pyproject.toml --concise \
		--ignore-missing-stub --ignore-positional-only --ignore-disjoint-bases

bench: .venv/with-bench .venv/core
	$(BIN)/python -m benchmarks.whole_processes
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.everyday
	$(BIN)/python -m benchmarks.cluster
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.estimators

soak: .venv/with-test .venv/core
	SOAK_OPS=10000000 $(BIN)/python -m pytest tests/dispatch/test_stress.py --timeout=0
	SOAK_PROGRAMS=$(SOAK_PROGRAMS) $(BIN)/python -m pytest tests/compiler/test_differential.py --timeout=0
	SOAK_PROGRAMS=$(SOAK_ARRAY_PROGRAMS) $(BIN)/python -m pytest tests/native -m "" -k test_programs_of_steps --timeout=0
	SOAK_PROGRAMS=$(SOAK_ARRAY_PROGRAMS) $(BIN)/python -m pytest tests/sharding/test_split_programs.py -m "" --timeout=0

numpy-tests: .venv/with-test .venv/core
	$(BIN)/python tests/numpys_own.py $(ARGS)

sanitize: .venv/with-sanitize
	CC=gcc CFLAGS="-O1 -fsanitize=address,undefined -fno-sanitize-recover=all" \
		$(BIN)/python setup.py --quiet build --build-base=build/sanitized --build-lib=build/sanitized/lib
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) libstdc++.so.6" ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		PYTHONMALLOC=malloc PYTHONPATH=$(CURDIR)/build/sanitized/lib PYTHONSAFEPATH=1 \
		$(BIN)/python -m pytest --capture=sys -m "" $(CORE_TESTS) $(ARGS)

EXTRAS_demo := jit,examples
EXTRAS_test := test
EXTRAS_lint := lint,jit,io,dask
EXTRAS_bench := bench
EXTRAS_sanitize := sanitize

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Installing the package builds the core too.
.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS_$*)]"
	touch $@ .venv/core

.venv/core: setup.py $(wildcard $(NATIVE)/*.pyx $(NATIVE)/*.pxi $(NATIVE)/*.h) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@
