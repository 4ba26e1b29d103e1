# `make run ARGS="--port 9000"` passes ARGS to `tutti serve`; `make test ARGS="-k engine"` to pytest.
PYTHON ?= python3
NPU := $(shell npu-smi info 2>/dev/null | grep -o -m1 -E '310P|910' | head -1 | tr P p)
DEVICE ?= $(if $(NPU),ascend$(NPU),$(if $(shell nvidia-smi -L 2>/dev/null | grep GPU),cuda,cpu))
ASCEND := $(filter ascend910 ascend310p,$(DEVICE))
# torch-npu is built for one version of torch.
TORCH ?= torch==$(if $(ASCEND),2.10.0,2.13.0)
TORCH_INDEX := $(or $(TORCH_INDEX_URL),https://download.pytorch.org/whl/cpu)

VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check
# uv installs several times faster, but does not read pip's settings, such as a mirror. `USE_UV=1` chooses it.
INSTALL := $(if $(USE_UV),$(PIP) -q uv && $(BIN)/uv pip install --python $(BIN)/python,$(PIP))
# uv leaves bytecode to the first start. Where that may not write it, each start would compile torch again.
export UV_COMPILE_BYTECODE ?= $(if $(PYTHONDONTWRITEBYTECODE),1,0)
INSTALLED := $(VENV)/installed-$(DEVICE)
DEV_INSTALLED := $(VENV)/installed-dev
PROTOS := $(wildcard protos/tutti/v1/*.proto)
STUBS ?= .

.PHONY: run install install-dev install-vllm test test-unit test-slow test-vllm test-vllm-ascend test-clients test-deploy check-images test-torch-2.10 check-gpu lint lint-protos check-install bench chaos protos constraints

run: $(INSTALLED)
	$(BIN)/tutti serve $(ARGS)

install: $(INSTALLED)

install-dev: $(DEV_INSTALLED)

# Adds vLLM to the environment that `make install` made. docs/vllm.md explains each step.
ASCEND_VLLM := services/thinker/vllm-ascend.txt
ASCEND_INDEX := $(or $(ASCEND_INDEX_URL),https://mirrors.huaweicloud.com/ascend/repos/pypi)
ASCEND_SOC := $(or $(SOC_VERSION),$(if $(filter ascend310p,$(DEVICE)),ascend310p1))
install-vllm:
ifeq ($(DEVICE),cuda)
	$(PIP) vllm==0.32.0
else ifneq ($(ASCEND),)
	$(PIP) --no-deps torchvision==0.25.0 torchaudio==2.10.0 --index-url $(TORCH_INDEX)
	$(PIP) --no-deps -r $(ASCEND_VLLM)
	$(if $(ASCEND_SOC),SOC_VERSION=$(ASCEND_SOC) $(PIP) --no-deps --no-build-isolation --force-reinstall \
		--no-cache-dir --no-binary vllm-ascend -c $(ASCEND_VLLM) vllm-ascend)
	$(if $(filter ascend910,$(DEVICE)),$(PIP) triton-ascend==3.2.2 --extra-index-url $(ASCEND_INDEX))
else
	@echo "vLLM is for DEVICE=cuda, ascend910 or ascend310p. On a CPU, use Tutti's own engine." >&2; exit 1
endif

# Much of the time goes to starting processes, which uses one core and needs cached bytecode.
# `ARGS="-n 0"` runs the tests one at a time.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist loadfile
test: $(DEV_INSTALLED)
	$(PYTEST) -m 'not slow and not deploy' $(ARGS)

test-unit: $(DEV_INSTALLED)
	$(PYTEST) -p tests.support.no_sockets -m 'not slow and not deploy' @tests/unit.txt $(ARGS)

test-slow: $(DEV_INSTALLED)
	$(PYTEST) -m 'slow and not deploy' $(ARGS)

test-deploy: $(DEV_INSTALLED)
	tests/deploy/install_tools.sh .tools cluster
	PATH="$(abspath .tools/bin):$$PATH" $(BIN)/python -m pytest tests/deploy tests/examples -m deploy $(ARGS)

check-images: $(DEV_INSTALLED)
	$(BIN)/python -m tests.deploy.check_images $(ARGS)

# Ascend's stack pins torch 2.10, so the models must run on it.
MODEL_TESTS := tests/runtime/engine tests/runtime/backends/ascend $(wildcard tests/services/*/families) \
	tests/services/code2wav tests/services/diffusion
test-torch-2.10:
	$(MAKE) test VENV=.venv-torch-2.10 TORCH=torch==2.10.0 DEVICE=cpu ARGS="$(or $(ARGS),$(MODEL_TESTS))"

# vLLM pins its own versions of transformers and FastAPI, so its tests have their own environment.
VLLM_PIP := .venv-vllm/bin/python -m pip install --disable-pip-version-check
test-vllm: .venv-vllm/installed
	.venv-vllm/bin/python -m pytest tests/vllm $(ARGS)

.venv-vllm/installed: tests/vllm/requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv-vllm
	$(VLLM_PIP) '$(TORCH)+cpu' 2>/dev/null || $(VLLM_PIP) '$(TORCH)' --index-url $(TORCH_INDEX)
	$(VLLM_PIP) --no-deps -r tests/vllm/requirements.txt
	$(VLLM_PIP) --no-warn-conflicts '$(TORCH)' -e .
	@touch $@

# The same tests with the versions that Ascend gets. vllm-ascend itself cannot be imported without an NPU.
test-vllm-ascend:
	$(MAKE) install-dev VENV=.venv-vllm-ascend TORCH=torch==2.10.0 DEVICE=cpu
	grep -v '^vllm-ascend==' $(ASCEND_VLLM) | .venv-vllm-ascend/bin/python -m pip install -q --no-deps -r /dev/stdin
	.venv-vllm-ascend/bin/python -m pytest tests/vllm $(ARGS)

# The frameworks' dependencies conflict with Tutti's and with each other's.
CLIENTS := $(basename $(notdir $(wildcard tests/clients/requirements/*.txt)))
test-clients: $(DEV_INSTALLED) $(CLIENTS:%=.venv-clients/%/installed)
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m tests.clients --environments .venv-clients --only $(CLIENTS) $(ARGS)

.venv-clients/%/installed: tests/clients/requirements/%.txt | $(DEV_INSTALLED)
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(if $(USE_UV),$(PIP) -q uv && $(BIN)/uv pip install --python $(@D)/bin/python,\
		$(BIN)/python -m pip --python $(@D)/bin/python install --disable-pip-version-check --no-compile) -r $<
	@touch $@

check-gpu:
	HF_HUB_OFFLINE=$${HF_HUB_OFFLINE:-1} $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu $(ARGS)

lint: $(DEV_INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# buf is not on PyPI. Its makers publish it on npm.
BUF ?= $(if $(shell command -v buf),buf,npx --yes @bufbuild/buf@1.75.0)
lint-protos:
	$(BUF) lint protos
	$(BUF) breaking protos --against tests/data/released/protos.binpb

check-install: $(DEV_INSTALLED)
	tests/check_install.sh

# Each benchmark runs even if an earlier one missed a target.
BENCH ?= text transcription release cascade hop quality
BENCH_PEERS := $(if $(filter text vision gguf_quality,$(BENCH)),llama.cpp) \
	$(if $(filter text,$(BENCH)),$(if $(filter q4_0,$(ARGS)),,openvino vllm)) \
	$(if $(filter transcription,$(BENCH)),openvino faster-whisper) \
	$(if $(filter quantized,$(BENCH)),quantizers) \
	$(if $(filter --faster-whisper,$(ARGS)),faster-whisper) \
	$(if $(filter --peer,$(ARGS)),llama.cpp faster-whisper speech-to-speech)
bench: $(DEV_INSTALLED) $(BENCH_PEERS:%=.peers/%.installed)
	missed=0; for name in $(BENCH); do $(BIN)/python -m benchmarks.$$name $(ARGS) || missed=1; done; exit $$missed

.peers/%.installed: | $(DEV_INSTALLED)
	$(if $(USE_UV),$(PIP) -q uv && UV=$(BIN)/uv) PYTHON=$(BIN)/python benchmarks/peers/install.sh .peers $*

chaos: $(DEV_INSTALLED)
	$(BIN)/python -m tests.chaos $(ARGS)

protos:
	PATH="$(abspath $(BIN)):$$PATH" python -m grpc_tools.protoc -Iprotos --python_out=$(STUBS) \
		--grpc_python_out=$(STUBS) --mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS) $(PROTOS)

# Run this in a fresh CPU environment, after changing the dependencies in pyproject.toml.
# Each device has its own build of torch, and that build pins its own Triton.
constraints:
	echo "# The versions that Tutti is tested with. \`make constraints\` writes this file." > constraints.txt
	$(BIN)/python -m pip freeze --exclude-editable --exclude torch --exclude triton --exclude uv >> constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Tutti needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# PyPI's torch for Linux is the CUDA build, several GB larger than the CPU one. So without a GPU, look
# first for a CPU build that pip already knows of, then in PyTorch's own index. On x86, torch-npu accepts
# no other build. On Arm, PyPI's torch 2.10 is the CPU one.
NEEDS_CPU_TORCH := $(and $(ASCEND),$(filter x86_64,$(shell uname -m)))
NO_CPU_TORCH := torch-npu needs $(TORCH)+cpu, which PyPI lacks, and $(TORCH_INDEX) did not supply it. \
	Set TORCH_INDEX_URL to a mirror of that index, or PIP_FIND_LINKS to a page or folder that has the wheel.
$(VENV)/torch-cpu $(VENV)/torch-ascend910 $(VENV)/torch-ascend310p: | $(BIN)/python
	$(PIP) '$(TORCH)+cpu' 2>/dev/null \
		|| $(PIP) '$(TORCH)$(if $(NEEDS_CPU_TORCH),+cpu)' --index-url $(TORCH_INDEX) \
		|| $(if $(NEEDS_CPU_TORCH),{ echo "$(NO_CPU_TORCH)" >&2; exit 1; },$(PIP) '$(TORCH)')
	@rm -f $(VENV)/torch-* && touch $@

$(VENV)/torch-cuda: | $(BIN)/python
	@if [ -e $(VENV)/torch-cpu ]; then $(BIN)/python -m pip uninstall -y torch; fi
	$(PIP) '$(TORCH)'
	@rm -f $(VENV)/torch-* && touch $@

$(VENV)/torch-%:
	@echo "There is no DEVICE=$*. Choose cpu, cuda, ascend910 or ascend310p." >&2; exit 1

$(INSTALLED): $(VENV)/torch-$(DEVICE) pyproject.toml constraints.txt
	$(INSTALL) -c constraints.txt '$(TORCH)' -e '.$(if $(ASCEND),[ascend])'
	$(BIN)/python -m compileall -q tutti runtime gateway services
	@touch $@

$(DEV_INSTALLED): $(INSTALLED)
	$(INSTALL) -c constraints.txt '$(TORCH)' -e '.[dev]'
	@touch $@
