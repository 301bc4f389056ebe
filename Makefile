PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint setup gpu-check

demo: setup
	$(BIN)/headrace demo

test: lint
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	scripts/typecheck.sh

# Installs nothing: without our environment it uses the machine's own Python and torch.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) bench/gpu_check.py

setup: $(VENV)/.installed
	@scripts/get-nats-server.sh $(BIN)

$(VENV)/.installed: pyproject.toml
	@scripts/install.sh $(PYTHON) $(VENV)
	@touch $@
