PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint setup

demo: setup
	$(BIN)/headrace demo

test: lint
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	scripts/typecheck.sh

setup: $(VENV)/.installed
	@scripts/get-nats-server.sh $(BIN)

$(VENV)/.installed: pyproject.toml
	@scripts/install.sh $(PYTHON) $(VENV)
	@touch $@
