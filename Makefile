PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo benchmark test lint lock

demo: .venv/.demo
	$(BIN)/autotune demo

# The headline figures: 100 simulated owners at each of three budgets. It takes about half an hour of one core.
benchmark: .venv/.dev
	$(BIN)/python benchmarks/score.py --tuner benchmarks/search.py:tune --first-seed 9000

test: .venv/.dev
	$(BIN)/python -m compileall -q autotune tests/support
	$(BIN)/pytest -n 2

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs uv.
lock:
	uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		pyproject.toml --output-file requirements.lock

.venv/.demo .venv/.dev: .venv/.%: pyproject.toml requirements.lock
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[$*]'
	touch $@
