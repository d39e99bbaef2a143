PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = -m pytest -q -n 2 --dist worksteal
# Byte-compiling all of torch takes minutes, so Python compiles and keeps what it imports.
INSTALL = install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE
OLDEST = .venv-oldest
VLLM = .venv-vllm
SGLANG = .venv-sglang
BENCH = vllm_check
CORE = tests/ops tests/passes tests/semantics tests/binding/test_apply.py tests/released \
	tests/kernels/test_triton_build.py tests/kernels/test_dispatch.py tests/test_torch_private.py \
	tests/binding/test_checkpointing.py tests/binding/test_model_code.py tests/binding/test_patches.py \
	tests/coverage tests/integration/test_generated_programs.py tests/body
# Costly cases that run on the newest torch alone.
ONCE = other_processors or no_compiler or sm_80 or sm_100 or gfx942 or (any_backend and inductor)

.PHONY: demo test test-oldest test-trainers test-vllm test-sglang bench-vllm bench-sglang test-all zoo lint

test test-oldest test-vllm test-sglang: export CXX = $(CURDIR)/tests/support/quick-g++
test test-oldest test-vllm test-sglang test-trainers: export PYTHONPATH = $(CURDIR)/tests/support/site

demo: $(VENV)/installed
	$(BIN)/python -m benchmarks.demo

test: $(VENV)/installed-dev
	$(BIN)/python $(PYTEST)

test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python $(PYTEST) $(CORE) -k "not ($(ONCE))"

test-trainers: $(VENV)/installed-trainers
	$(BIN)/python $(PYTEST) -m trainers tests/engines/trainers tests/semantics

test-vllm: $(VLLM)/installed
	$(VLLM)/bin/python $(PYTEST) tests/engines/vllm

test-sglang: $(SGLANG)/installed
	$(SGLANG)/bin/python $(PYTEST) tests/engines/sglang -m "$(MARKS)"

bench-vllm: $(VLLM)/installed
	VLLM_TARGET_DEVICE=cpu VLLM_CPU_OMP_THREADS_BIND=nobind VLLM_HOST_IP=127.0.0.1 \
	GLOO_SOCKET_IFNAME=lo TORCHDYNAMO_DISABLE=1 $(VLLM)/bin/python -m benchmarks.$(BENCH)

bench-sglang: $(SGLANG)/installed
	$(SGLANG)/bin/python -m benchmarks.sglang_check

test-all: $(VENV)/installed-trainers
	$(BIN)/python $(PYTEST) -m ""

zoo: $(VENV)/installed-dev
	$(BIN)/python $(PYTEST) -m "" tests/integration/test_zoo.py tests/body/test_models.py \
		tests/engines/test_hosted.py

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip $(INSTALL) -e .
	touch $@

$(VENV)/installed-dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip $(INSTALL) -e ".[dev]"
	touch $@

# Megatron-Core's router and the others' fused heads need none of their other dependencies.
$(VENV)/installed-trainers: $(VENV)/installed-dev
	$(BIN)/pip $(INSTALL) -e ".[test-trainers]"
	$(BIN)/pip $(INSTALL) --no-deps "megatron-core==0.16.*" "verl==0.9.*" "liger-kernel==0.8.*" \
		"cut-cross-entropy==25.1.*" "flashinfer-python==0.7.*"
	touch $@

$(OLDEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip $(INSTALL) -e ".[test]" "torch==2.11.*"
	touch $@

$(VLLM)/installed: pyproject.toml
	$(PYTHON) tests/engines/vllm/install.py $(VLLM)
	$(VLLM)/bin/pip $(INSTALL) -e ".[test]" "trl>=1.20,<1.21"
	touch $@

$(SGLANG)/installed: pyproject.toml tests/engines/sglang/install.sh
	$(PYTHON) -m venv $(SGLANG)
	tests/engines/sglang/install.sh $(SGLANG)
	$(SGLANG)/bin/pip $(INSTALL) -e ".[test]"
	touch $@
