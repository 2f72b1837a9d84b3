PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --dist worksteal

.PHONY: demo quick test test-all lint bench docs

demo: .venv/runtime
	$(BIN)/npujax plan examples/layer_norm.mlir
	$(BIN)/npujax golden examples/layer_norm.mlir --out build/demo --force

quick: .venv/dev
	$(PYTEST) -m 'not exhaustive' @tests/quick.txt

test: .venv/dev
	$(PYTEST) -m 'not exhaustive'

test-all: test
	$(PYTEST) -m exhaustive

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev
	$(BIN)/pip install --quiet -e '.[bench]'
	$(BIN)/python -m bench

docs: .venv/runtime
	$(BIN)/pip install --quiet -e '.[docs]'
	$(BIN)/mkdocs build

.venv/runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/dev: .venv/runtime
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@
