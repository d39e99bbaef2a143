PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = -m pytest -q -n 2 --dist worksteal
# Byte-compiling all of torch takes minutes, so Python compiles and keeps what it imports.
# uv unpacks a large wheel many times as fast as pip.
UV = .venv-uv/bin/uv
INSTALL = $(UV) pip install -q --python
export UV_NATIVE_TLS = 1
ifdef PIP_FIND_LINKS
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
endif
unexport PYTHONDONTWRITEBYTECODE
OLDEST = .venv-oldest
VLLM = .venv-vllm
SGLANG = .venv-sglang
LLAMA = .venv-llama
BENCH = vllm_check
# What can differ on the oldest torch and Triton: private APIs, what Dynamo makes of our code,
# torch's own kernels and loaders, and the Triton compiler and interpreter.
BY_VERSION = tests/private_apis tests/passes tests/coverage tests/released \
	$(addprefix tests/binding/test_,apply.py checkpointing.py model_code.py) \
	$(addprefix tests/body/test_,compiled.py other_ops.py against_torch.py first_use.py) \
	tests/body/test_fused.py::test_inductors_code_has_the_bits_of_eager_code \
	tests/body/test_attention.py::test_the_backward_pass_reads_our_statistics[auto-dtype0-spans] \
	tests/kernels/test_dispatch.py::test_every_public_call_runs_on_generated_kernels_forward_and_backward \
	$(addprefix tests/kernels/test_triton_build.py::test_,$(TRITON_BUILDS))
TRITON_BUILDS = partial_sums_leave_the_tensor_core the_bodys_kernels_build_without_spills[sm_90] \
	a_launch_and_its_trial_get_the_binary_that_the_jit_would_give_them

.PHONY: demo test test-oldest test-trainers test-vllm test-verl test-sglang test-llama bench-vllm \
	bench-sglang test-all zoo lint

test test-oldest test-vllm test-verl test-sglang: export CXX = $(CURDIR)/tests/support/quick-g++
test test-oldest test-vllm test-verl test-sglang test-trainers: export PYTHONPATH = $(CURDIR)/tests/support/site

demo: $(VENV)/installed
	$(BIN)/python -m benchmarks.demo

test: $(VENV)/installed-dev
	$(BIN)/python $(PYTEST)

test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python $(PYTEST) $(BY_VERSION) -k "not (any_backend and inductor)"

test-trainers: $(VENV)/installed-trainers
	$(BIN)/python $(PYTEST) -m trainers tests/engines/trainers tests/semantics

test-vllm: $(VLLM)/installed
	$(VLLM)/bin/python $(PYTEST) tests/engines/vllm

test-verl: $(VLLM)/installed
	$(VLLM)/bin/python -m pytest -q tests/engines/verl

test-llama: $(VENV)/installed-dev $(LLAMA)/bin/llama-quantize
	PATH="$$PATH:$(CURDIR)/$(LLAMA)/bin" $(BIN)/python -m pytest -q tests/engines/llama_cpp -k quantis

test-sglang: $(SGLANG)/installed
	$(SGLANG)/bin/python $(PYTEST) tests/engines/sglang -m "$(MARKS)"

bench-vllm: $(VLLM)/installed
	VLLM_TARGET_DEVICE=cpu VLLM_CPU_OMP_THREADS_BIND=nobind VLLM_HOST_IP=127.0.0.1 \
	GLOO_SOCKET_IFNAME=lo $(VLLM)/bin/python -m benchmarks.$(BENCH)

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

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install -q uv

$(VENV)/installed: pyproject.toml | $(UV)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(BIN)/python -e .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(UV)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(BIN)/python -e ".[dev]"
	touch $@

# Megatron-Core's router and the others' fused heads need none of their other dependencies.
$(VENV)/installed-trainers: $(VENV)/installed-dev
	$(INSTALL) $(BIN)/python -e ".[test-trainers]"
	$(INSTALL) $(BIN)/python --no-deps "megatron-core==0.16.*" "verl==0.9.*" "liger-kernel==0.8.*" \
		"cut-cross-entropy==25.1.*" "flashinfer-python==0.7.*"
	touch $@

$(OLDEST)/installed: pyproject.toml | $(UV)
	$(PYTHON) -m venv $(OLDEST)
	$(INSTALL) $(OLDEST)/bin/python -e ".[test]" "torch==2.11.*"
	touch $@

# verl asks for older releases of transformers and vLLM than are tested.
$(VLLM)/installed: pyproject.toml | $(UV)
	$(PYTHON) tests/engines/vllm/install.py $(VLLM) $(UV)
	$(INSTALL) $(VLLM)/bin/python -e ".[test]" "trl>=1.20,<1.21" peft \
		"ray==2.61.*" "tensordict==0.10.*" hydra-core codetiming torchdata
	$(INSTALL) $(VLLM)/bin/python --no-deps "verl==0.9.*" "TransferQueue==0.1.*"
	touch $@

$(SGLANG)/installed: pyproject.toml tests/engines/sglang/install.sh | $(UV)
	$(PYTHON) -m venv $(SGLANG)
	tests/engines/sglang/install.sh $(SGLANG) $(UV)
	$(INSTALL) $(SGLANG)/bin/python -e ".[test]"
	touch $@

$(LLAMA)/bin/llama-quantize:
	micromamba create -q -y -p $(CURDIR)/$(LLAMA) -c conda-forge "llama.cpp=*=cpu*"
