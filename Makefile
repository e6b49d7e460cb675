PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo benchmark test test-cluster lint lock

demo: .venv/.demo
	$(BIN)/autotune demo

# The headline figures: 200 simulated owners at each of three budgets. It takes about half an hour of one core.
benchmark: .venv/.dev
	$(BIN)/python benchmarks/score.py --tuner benchmarks/search.py:tune --first-seed 14000 --seeds 200

test: .venv/.dev
	$(BIN)/python -m compileall -q autotune tests/support
	$(BIN)/pytest -n 2

# Two nodes on this machine, with real sparkrun, Ray and vLLM. It needs root and what .ci/run installs, and takes about half an hour.
test-cluster: .venv/.dev .venv-ray
	AUTOTUNE_TEST_SPARKRUN=$(CURDIR)/.venv-sparkrun/bin/sparkrun $(BIN)/pytest tests/cluster -m slow_cluster

.venv-ray:
	.venv-vllm/bin/uv pip install --quiet --python .venv-vllm/bin/python --compile-bytecode --target $@ ray==2.61.0

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A study on SGLang for the CPU. It needs Docker, micromamba and 4 GB of disk.
.PHONY: test-sglang
test-sglang: .venv/.dev
	.ci/install-sglang $(CURDIR)/.venv-sglang
	AUTOTUNE_TEST_SGLANG=$(CURDIR)/.venv-sglang $(BIN)/pytest tests/sglang

# Needs uv.
lock:
	uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		pyproject.toml --output-file requirements.lock

.venv/.demo .venv/.dev: .venv/.%: pyproject.toml requirements.lock
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[$*]'
	touch $@
