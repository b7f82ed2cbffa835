PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: install demo test lint conformance bench

install: $(VENV)/installed

# torch goes first, so that the pin decides which build of it is fetched.
$(VENV)/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/brainlearn train ei-mnist

test: install
	$(BIN)/pytest --numprocesses auto

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

conformance: install
	$(BIN)/python conformance/run.py

bench: install
	$(PIP) --editable '.[bench]'
	$(BIN)/python benchmarks/run.py $(BENCH)

include cuda.mk
