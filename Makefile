PYTHON ?= python3
BIN := .venv/bin

# Two workers with one thread each, so that they do not compete for cores.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

.PHONY: demo test test-slow test-all lint gpu

demo: .venv/.installed
	$(BIN)/detector train experiment=demo

test: .venv/.installed-dev
	$(PYTEST) -m "not slow"

test-slow: .venv/.installed-dev
	$(PYTEST) -m slow

test-all: .venv/.installed-dev
	$(PYTEST)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# All that needs a GPU: the tests, then the benchmarks' tables.
gpu: .venv/.installed-dev
	$(BIN)/detector doctor device=cuda
	$(BIN)/pytest -m gpu -q
	$(BIN)/python -m benchmarks.ops --device cuda
	$(BIN)/python -m benchmarks.step --device cuda

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ .venv/.installed
