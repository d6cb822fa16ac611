# Each target sets up the environment that it needs.
PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test lint bench

demo: .venv/base
	$(BIN)/meshloom simulate gemm:640x640x640 -o out/gemm
	$(BIN)/meshloom verify out/gemm/design.json
	$(BIN)/meshloom simulate examples/loops.lg --fn sum --arg n=1000

test: .venv/dev
	$(BIN)/pytest -q -n auto

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev
	$(BIN)/python benchmarks/run.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[dev]'
	touch $@ .venv/base
