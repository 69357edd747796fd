# Every target makes and fills its own virtual environment.
PYTHON ?= python3
VENV ?= .venv
# What the project is developed against. Anything from 2.6 works: make test TORCH=torch==2.6.0
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
# The stand-in for a GPU reads the arguments of this torch's kernels. It must be a CUDA 13 build.
CUDA_TORCH ?= torch==2.14.1
CUDA_VENV ?= .venv-cuda
CUDA_PYTHON := $(CUDA_VENV)/bin/python
STANDIN := build/standin/libcuda.so.1
# A later torchao fails to import on torch 2.6, and transformers' models then fail with it.
PINS_test := $(if $(findstring ==2.6,$(TORCH)),'torchao<0.17')

.PHONY: demo test test-cuda test-oldest lint test-engines test-sglang test-vllm test-image
.PHONY: test-cluster bench bench-overhead gpu gpu-wheels

demo: $(VENV)/.has-transformers
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-modelexpress
# The tests start hundreds of processes, and each would otherwise compile the source.
	$(BIN)/python -m compileall -q streamer app tests benchmarks
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile $(ARGS)

# Runs tests/gpu without a GPU. The first line fails where the tests would all skip.
test-cuda: $(STANDIN)
	tests/standin/run $(CUDA_PYTHON) -c 'import torch; torch.cuda.init()'
	STANDIN_CUFILE=1 tests/standin/run $(CUDA_PYTHON) -m pytest tests/gpu \
		--numprocesses=2 --dist=loadfile $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy streamer app
	$(BIN)/lint-imports --no-cache

test-oldest:
	tests/oldest/run

test-engines: $(STANDIN)
	$(MAKE) --jobs=2 --output-sync test-vllm test-sglang

test-sglang:
	tests/sglang/run

test-vllm:
	tests/vllm/run

test-cluster: $(VENV)/.has-test
	PYTHON=$(BIN)/python tests/cluster/run $(ARGS)

test-image:
	docker/check-image '$(TORCH)'
	docker/check-image slim

bench: $(VENV)/.has-bench $(VENV)/.has-modelexpress
	! command -v nvidia-smi >/dev/null || $(BIN)/python -m pip install --quiet instanttensor || true
	$(BIN)/python -m compileall -q streamer app tests benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

bench-overhead: $(STANDIN)
	STANDIN_DRY=1 tests/standin/run $(CUDA_PYTHON) -m benchmarks.overhead $(ARGS)

# Works offline with the machine's own Python and torch, and changes none of its packages.
gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

# Gathers what `make gpu` needs on a machine with no network: make gpu-wheels ARGS='--python 3.12'
gpu-wheels:
	$(PYTHON) -m benchmarks.gpu.wheels $(ARGS)

$(VENV)/.has-torch:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11+ is needed")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	touch $@

$(VENV)/.has-%: pyproject.toml $(VENV)/.has-torch
	$(BIN)/python -m pip install --quiet --editable '.[$*]' $(PINS_$*)
	touch $@

# Only its writer of deltas is used, which needs few of the packages that it asks for.
$(VENV)/.has-modelexpress: $(VENV)/.has-test
	$(BIN)/python -m pip install --quiet --no-deps modelexpress==0.7.0
	touch $@

$(CUDA_VENV)/.has-standin-needs: pyproject.toml
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_PYTHON) -m pip install --quiet '$(CUDA_TORCH)' 'nvidia-cuda-crt==13.*' --editable '.[test]'
	touch $@

$(STANDIN): tests/standin/build $(wildcard tests/standin/*.cpp tests/standin/*.h) \
		$(CUDA_VENV)/.has-standin-needs
	tests/standin/build $(CUDA_PYTHON)
