# Each target sets up the environment that it needs.
PYTHON ?= python3
BIN = .venv/bin

.PHONY: demo test lint bench

demo: .venv/base
	$(BIN)/meshloom simulate examples/attention.py -o out/attention \
	  --arg 'q=float32[256,64]' --arg 'k=float32[256,64]' --arg 'v=float32[256,64]'
	$(BIN)/meshloom verify out/attention/design.json
	@echo "Open out/attention/report.html for the pictures."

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
