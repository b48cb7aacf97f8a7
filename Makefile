PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
NATIVE := $(shell find plugins -name '*.h' -o -name '*.cpp')
FORMATTED := $(NATIVE) $(shell find plugins/cuda tests -name '*.cu*' -o -name '*.h' -o -name '*.cpp') samples/decode.c
INSTALLED := .venv/installed
# pip compiles nothing ahead, since most of torch is never imported. What is must then be cached.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-trt gpu-counts test test-fast test-all sanitize sanitize-all lint format generate bench install clean

demo: $(INSTALLED)
	$(BIN)/kvplug doctor
	$(BIN)/kvplug export $(MODEL) -o models/demo
	$(BIN)/kvplug compare models/demo
	$(BIN)/kvplug generate models/demo "Why is the sky blue?" --max-new-tokens 64

HAS_GPU := PYTHONPATH=tests $(BIN)/python -c 'import emulator, sys; sys.exit(not emulator.real_gpu())'

demo-trt: $(INSTALLED)
	@if $(HAS_GPU); then $(MAKE) .venv/tensorrt; fi
	$(BIN)/python tools/demo_trt.py $(MODEL) models/demo-trt

gpu-counts: $(INSTALLED)
	$(BIN)/python tools/gpu_counts.py $(MODEL) models/$(notdir $(MODEL))-float16

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

test-fast: ARGS += -m "fast and not exhaustive"
test-fast: export HF_HUB_OFFLINE = 1
test-fast: test

test-all: ARGS += -m ""
test-all: test

SANITIZE := $(BIN)/python tests/sanitize.py tests/ops -k 'not (torch or emulator or gpu or lowering)'

sanitize: $(INSTALLED)
	$(SANITIZE) $(ARGS)

sanitize-all: sanitize
	$(SANITIZE) --shipped $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(FORMATTED)

# After a change to a schema.
generate: $(INSTALLED)
	$(BIN)/python tools/generate.py

bench: $(INSTALLED)
	$(BIN)/kvplug bench --threads 1
	$(BIN)/kvplug bench

install: $(INSTALLED)

clean:
	rm -rf .venv build dist

.venv/requirements: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt
	touch $@

$(INSTALLED): .venv/requirements pyproject.toml CMakeLists.txt $(NATIVE)
	$(BIN)/pip install --quiet --no-compile --editable '.[cpu,cuda,export,serve]'
	touch $@

.venv/tensorrt: $(INSTALLED)
	$(BIN)/pip install --quiet --no-compile --editable '.[tensorrt]'
	touch $@
