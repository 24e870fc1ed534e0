PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
STUBS ?= .
JOBS ?= 4

BACKENDS := .venv/.backends
VULKAN := .venv/vulkan
MESA := .venv/lavapipe

.PHONY: demo test test-vulkan lint portability check-install stubs

demo: $(INSTALLED)
	$(BIN)/ringlet demo

test: lint
	$(BIN)/python -m compileall -q cluster engines topology  # once, for the many daemons that the tests start
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadgroup --no-loadscope-reorder

# ggml's Vulkan device, on Mesa's software driver. docs/ggml.md lists the system packages that it needs.
test-vulkan: $(VULKAN)/llama_cpp
	PYTHONPATH=$(abspath $(VULKAN)) VK_ICD_FILENAMES=$$(echo $(abspath $(MESA))/share/vulkan/icd.d/*.json) GGML_VK_VISIBLE_DEVICES=0 \
		$(BIN)/pytest --numprocesses 2 -k vulkan tests/engines/backends tests/ring/test_backends.py

# Debian 12's headers are too old for ggml, and its driver crashes in the quantized shaders.
$(MESA): | $(BIN)/python
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge mesa-lavapipe libvulkan-headers

# Unoptimized C++ builds faster, and these tests spend their time in shaders.
$(VULKAN)/llama_cpp: | $(BACKENDS) $(MESA)
	CMAKE_ARGS="-DGGML_VULKAN=ON -DVulkan_INCLUDE_DIR=$(abspath $(MESA))/include -DLLAVA_BUILD=OFF -DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG" \
		$(BIN)/python -m pip install --quiet --no-cache-dir --no-deps --constraint constraints.txt --target $(VULKAN) llama-cpp-python

lint: $(BACKENDS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

portability: $(BACKENDS)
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

# ggml is compiled, which takes minutes. The demo does without it.
$(BACKENDS): $(INSTALLED)
	CMAKE_ARGS=-DLLAVA_BUILD=OFF $(BIN)/python -m pip install --quiet --constraint constraints.txt llama-cpp-python 'mlx[cpu]'
	touch $@
