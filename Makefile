# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
NATIVE := $(wildcard src/torchferry/_native/*.[ch] src/torchferry/_native/*/*.[ch])
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadgroup
FUZZ_SECONDS ?= 1200

# Compiling every module of every dependency takes minutes, so Python compiles those it imports.
INSTALL := $(BIN)/pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest lint test-slow test-matrix test-install test-windows test-arm bench fuzz docs

demo: .venv/demo.stamp
	$(BIN)/python examples/digits.py

test: lint pytest

pytest: .venv/dev.stamp
	$(PYTEST) -m 'not slow and not gpu'
	$(PYTEST) -m 'gpu and not slow' -p tests.simulated_cuda tests

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict --quiet

test-slow: .venv/dev.stamp
	$(BIN)/pytest -q -m slow

test-matrix:
	scripts/test-matrix

test-install:
	PYTHON=$(PYTHON) TORCH=$(TORCH) scripts/test-install

test-windows test-arm:
	scripts/$@

bench: .venv/dev.stamp
	$(BIN)/python -m benchmarks

fuzz: .venv/dev.stamp
	$(INSTALL) atheris
	fuzz/run $(BIN)/python $(FUZZ_SECONDS)

docs: .venv/dev.stamp
	$(BIN)/mkdocs serve

# torch goes first and alone, so that no other package chooses its version.
.venv/torch.stamp:
	$(PYTHON) -m venv .venv
	$(INSTALL) $(TORCH)
	touch $@

# The stem is the name of an extra. Installing also compiles the C core.
.venv/%.stamp: .venv/torch.stamp pyproject.toml setup.py $(NATIVE)
	$(INSTALL) $(TORCH) -e '.[$*]'
	touch $@
