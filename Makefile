PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check
PIP := $(INSTALL) --quiet --constraint constraints.txt

.PHONY: demo test test-long test-floors check-beside lint format schemas bench constraints

demo: .venv/core
	$(BIN)/eventsink demo

test: .venv/dev
	$(BIN)/pytest -n auto --dist worksteal

test-long: .venv/dev
	EVENTSINK_LONG_TESTS=1 $(BIN)/pytest -n auto --dist worksteal
	EVENTSINK_LONG_TESTS=1 $(BIN)/pytest -n auto --dist worksteal --postgres tests/runtimes tests/recording tests/budgets

# These two need uv. The tests' own packages come second, so that they raise no floor.
test-floors:
	uv venv --quiet --clear --python $(PYTHON) .venv/floors
	uv pip install --quiet --python .venv/floors --resolution lowest-direct --editable '.[nats,opentelemetry,postgres]'
	uv pip install --quiet --python .venv/floors --constraint constraints.txt httpx hypothesis jsonschema playwright pytest
	.venv/floors/bin/pytest -p no:cacheprovider $$(grep -v '^#' tests/floors.txt)

# Each framework is held at the release that it gets alone, or else the resolver would settle for an old one.
BESIDE ?= google-adk strands-agents litellm crewai fastapi
RESOLVE := uv pip compile --quiet --python $(PYTHON) -
check-beside:
	@for name in $(BESIDE); do \
		newest=$$(echo $$name | $(RESOLVE) | grep "^$$name==") || exit; \
		for ours in . '.[opentelemetry]'; do \
			printf '%s\n' "$$newest" "$$ours" | $(RESOLVE) > /dev/null && echo "$$ours resolves beside $$newest" || exit; \
		done; \
	done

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

# It also needs rg, nats-server, chromium and npm. HISTORY names Claude Code folders to import in place of the synthetic ones.
HISTORY ?= .venv/history-4000 .venv/history-400
bench: export PATH := $(PATH):/usr/sbin:$(CURDIR)/.venv/peers/bin:$(CURDIR)/.venv/peers/node_modules/.bin
bench: .venv/dev .venv/peers/ready $(HISTORY)
	$(INSTALL) --quiet --constraint constraints.txt --editable '.[bench]'
	for name in startup core turns openai_session pydantic_ai_store langgraph_saver following pages diff rerun relay search catalog postgres postgres_catalog budget tools otlp; do \
		$(BIN)/python benchmarks/$$name.py && echo || exit; \
	done
	$(BIN)/python benchmarks/importing.py $(HISTORY)
	$(BIN)/python benchmarks/statusline.py $(firstword $(HISTORY))
	$(BIN)/python benchmarks/serve.py --history $(firstword $(HISTORY)) --keep .venv/serve-stores

.venv/peers/ready: | $(BIN)/python
	$(PYTHON) -m venv .venv/peers
	.venv/peers/bin/pip install --quiet claude-code-log==1.7.0 agentsview==0.46.1 arize-phoenix==20.26.1 'opentelemetry-sdk<1.46'
	npm install --silent --prefix .venv/peers ccusage@20.0.24
	touch $@

.venv/history-%: | .venv/dev
	$(BIN)/python benchmarks/history.py $@ $*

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
