PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
STUBS ?= .
JOBS ?= 4

.PHONY: demo test lint portability check-install stubs

demo: $(INSTALLED)
	$(BIN)/ringlet demo

test: lint
	$(BIN)/python -m compileall -q cluster engines topology  # once, for the many daemons that the tests start
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadgroup --no-loadscope-reorder

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

portability: $(INSTALLED)
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin

check-install: $(INSTALLED)
	$(BIN)/python -m scripts.check_install

# Run after changing the schema. The stubs are committed, so that an install needs no protoc.
stubs: $(INSTALLED)
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m grpc_tools.protoc -Icluster/peers=proto \
		--python_out=$(STUBS) --mypy_out=quiet:$(STUBS) --grpc_python_out=$(STUBS) cluster/peers/ringlet.proto

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml setup.py constraints.txt $(wildcard engines/backends/core/csrc/*) cluster/ring/head/_race.c | $(BIN)/python
	RINGLET_REQUIRE_CORE=1 $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
