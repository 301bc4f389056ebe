PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench setup gpu-check

demo: setup
	$(BIN)/headrace demo

test: lint
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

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
