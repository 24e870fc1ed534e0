PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
STUBS ?= .
JOBS ?= 4

TORCH := .venv/.torch
PRODUCT := .venv/.product
INSTALLED := .venv/.installed
BACKENDS := .venv/.backends
VULKAN := .venv/vulkan
MESA := .venv/lavapipe

.PHONY: serve demo test test-vulkan lint portability check-install stubs

serve: $(PRODUCT)
	$(BIN)/ringlet serve $(ARGS)

demo: $(PRODUCT)
	$(BIN)/ringlet demo

test: lint
	$(BIN)/python -m compileall -q cluster engines topology  # once, for the many daemons that the tests start
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadgroup --no-loadscope-reorder

# ggml's Vulkan device, on Mesa's software driver. docs/ggml.md lists the system packages that it needs.
# Compiling its shaders takes most of the time. The ring comes last, when Mesa has them in its cache.
ON_LAVAPIPE = PYTHONPATH=$(abspath $(VULKAN)) GGML_VK_VISIBLE_DEVICES=0 GALLIVM_PERF=nopt \
	VK_ICD_FILENAMES=$$(echo $(abspath $(MESA))/share/vulkan/icd.d/*.json)
test-vulkan: $(VULKAN)/llama_cpp
	$(ON_LAVAPIPE) $(BIN)/pytest --numprocesses 2 -k vulkan tests/engines/backends
	$(ON_LAVAPIPE) $(BIN)/pytest -k vulkan tests/ring/test_backends.py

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

# The default torch for Linux brings several GB of CUDA, which only an NVIDIA card can use. pip's own sources seldom
# have the CPU build, but uv knows where PyTorch publishes it.
$(TORCH): constraints.txt | $(BIN)/python
	if [ "$$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null; then \
		$(PIP) "$$(grep '^torch==' constraints.txt)+cpu" 2>/dev/null || \
		{ $(PIP) uv && $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --torch-backend cpu torch; }; \
	fi
	touch $@

SOURCES := pyproject.toml setup.py $(wildcard engines/backends/core/csrc/*) cluster/ring/head/_race.c

$(PRODUCT): $(SOURCES) $(TORCH)
	$(PIP) --editable .
	touch $@

$(INSTALLED): $(SOURCES) $(TORCH)
	RINGLET_REQUIRE_CORE=1 $(PIP) --editable '.[dev]'
	touch $(PRODUCT) $@

# ggml is compiled, which takes minutes. A node on a CPU does without it.
$(BACKENDS): $(INSTALLED)
	CMAKE_ARGS=-DLLAVA_BUILD=OFF $(PIP) llama-cpp-python 'mlx[cpu]'
	touch $@
