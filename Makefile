PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Two workers take whole files, in the order that tests/support/tiers.py gives.
PARALLEL := --numprocesses=2 --dist=loadfile --no-loadscope-reorder
# The tests start many Python processes, and without a bytecode cache each one compiles Headrace again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test test-tools coverage test-models lint bench setup gpu-check

demo: setup
	$(BIN)/headrace demo

quick: $(VENV)/.installed
	$(BIN)/pytest $(PARALLEL) --quick

test: setup
	@$(MAKE) --no-print-directory --jobs=2 lint test-tools
	$(BIN)/pytest $(PARALLEL)

test-tools:
	@scripts/get-simde.sh $(VENV)/include
	@scripts/get-prometheus.sh $(BIN)
	@scripts/get-chromium.sh

# The leading dash lets the report follow a failed test too.
coverage: setup test-tools
	$(BIN)/coverage erase
	-$(BIN)/coverage run -m pytest $(PARALLEL)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

# Downloads 13 GB. To use a file that you have: make test-models GGUF=FILE.gguf
test-models: setup
	$(BIN)/python bench/model_check.py $(if $(GGUF),--gguf $(GGUF))
	$(BIN)/python bench/tool_loops.py
	$(BIN)/python bench/sdk_check.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	scripts/typecheck.sh

bench: setup
	$(BIN)/python bench/peers.py $(PEERS)

# Installs nothing: without our environment it uses the machine's own Python and torch.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) bench/gpu_check.py

setup: $(VENV)/.installed
	@scripts/get-nats-server.sh $(BIN)

$(VENV)/.installed: pyproject.toml
	@scripts/install.sh $(PYTHON) $(VENV)
	@touch $@
