PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-long lint format schemas bench constraints

demo: .venv/core
	$(BIN)/eventsink demo

test: .venv/dev
	$(BIN)/pytest -n auto

test-long: .venv/dev
	EVENTSINK_LONG_TESTS=1 $(BIN)/pytest -n auto

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev
	$(BIN)/ruff check --fix --quiet .
	$(BIN)/ruff format .

schemas: .venv/core
	$(BIN)/python -m eventsink.schemas schemas

bench: .venv/dev
	$(BIN)/python benchmarks/core.py
	$(BIN)/python benchmarks/openai_session.py
	$(BIN)/python benchmarks/langgraph_saver.py
	$(BIN)/python benchmarks/following.py
	$(BIN)/python benchmarks/pages.py
	$(BIN)/python benchmarks/relay.py
	$(BIN)/python benchmarks/search.py
	$(BIN)/python benchmarks/catalog.py
	$(if $(HISTORY),$(BIN)/python benchmarks/importing.py $(HISTORY),@echo 'Set HISTORY to a Claude Code folder to time imports.')

# Pins what is installed now.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[dev]'
	touch $@ .venv/core
