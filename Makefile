PYTHON ?= python3.14
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet
TORCH := torch==2.16.0
ON_ALL_CORES := --numprocesses auto --dist worksteal

# The tests that run the reference systems, fits, scripts, examples, docs and builds from end to end.
WHOLE_RUNS := tests/recipes tests/stored tests/backends/test_build.py tests/vs_brian/test_protocols.py \
	$(wildcard $(addprefix tests/api/test_,docs.py fitting*.py package.py search.py trainer.py))

.PHONY: install demo test test-runs lint conformance bench

install: $(VENV)/installed

# PyTorch's CPU build if it can be had, since PyPI's for Linux brings 5 GB of CUDA.
$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(PIP) '$(TORCH)' --index-url https://download.pytorch.org/whl/cpu --retries 0 --timeout 10 2>/dev/null \
		|| $(PIP) '$(TORCH)'
	$(PIP) --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/brainlearn train ei-mnist

test: install
	$(BIN)/pytest $(ON_ALL_CORES) $(addprefix --ignore=,$(WHOLE_RUNS))

test-runs: install
	$(BIN)/pytest $(ON_ALL_CORES) $(WHOLE_RUNS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

conformance: install
	$(BIN)/python conformance/run.py
	$(BIN)/python conformance/gradients.py

bench: install
	$(PIP) --editable '.[bench]'
	$(BIN)/python benchmarks/run.py $(BENCH)

include cuda.mk
