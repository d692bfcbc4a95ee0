include constraints/releases.mk

PYTHON ?= python3
CHIP ?= 910B3
VENV ?= .venv
SERVING_ENV ?= .venv-serving
RELEASES_ENV ?= .venv-releases
TRITON_ENV ?= .venv-triton
NEWEST_ENV ?= .venv-newest
export SERVING_ENV RELEASES_ENV TRITON_ENV NEWEST_ENV
# The tests start hundreds of Pythons, and each would compile the same files again.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
SERVING_PINS := constraints/vllm-omni-$(MAIN_RELEASE).txt
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints/torch-npu-2.13.txt
PYTEST := scripts/loopback-only.sh $(BIN)/python -m pytest
# Two workers with a thread each. A file stays on one worker, so that its tests share their server.
# The files keep the order that tests/conftest.py gives them.
PYTEST_2 := OMP_NUM_THREADS=1 $(PYTEST) -n 2 --dist loadfile --no-loadscope-reorder
# pip keeps one core busy at most, so the environments are installed side by side.
SIDE_BY_SIDE := --no-print-directory --jobs=3 --output-sync=target
# The checkpoints of real size add up to 50 GB, so each test's folder is deleted when it has passed.
SLOW := -m slow -o tmp_path_retention_policy=failed
CARD := $(wildcard /dev/davinci*)
# With no card the dry run computes each value on the CPU, so the default is a model that is small enough for that.
MODEL ?= $(if $(CARD),Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice,rhasspy/piper-voices:en_US-ljspeech-medium)
# On a card, the GPL extra is installed only for a MODEL that looks like a Piper voice.
EXTRAS = $(if $(findstring piper,$(MODEL))$(filter %.onnx,$(MODEL))$(wildcard $(MODEL)/*.onnx.json),[piper])
VOICES := en_US-ljspeech-medium en_US-john-medium en_GB-cori-high

.PHONY: demo serve bench test test-quick test-all test-slow lint check-deploy test-envs serving-env release-envs triton-env newest-env trained-weights

ifeq ($(CARD),)
demo: $(VENV)/.installed
	$(BIN)/python scripts/demo.py "$(MODEL)" --chip $(CHIP)

serve: serving-env
	$(SERVING_ENV)/bin/npu-tts dry-run --chip $(CHIP) $(if $(REPORT),--report "$(REPORT)") -- \
		$(SERVING_ENV)/bin/vllm serve "$(MODEL)" --omni --host 127.0.0.1 $(ARGS)
else
# On a card, the environment at hand holds the torch and torch-npu that match its CANN.
demo:
	$(PYTHON) -m pip install --quiet --editable ".$(EXTRAS)"
	$(PYTHON) scripts/demo.py "$(MODEL)"

serve:
	$(PYTHON) -m pip install --quiet --editable ".$(EXTRAS)"
	vllm serve "$(MODEL)" --omni $(ARGS)
endif

bench: $(VENV)/.tools serving-env
	scripts/loopback-only.sh $(BIN)/python -m benchmarks $(ARGS)

# Python compiles a file when it is first imported, and the tests import less than half of what pip would compile.
test test-slow: export PIP_COMPILE := 0

test:
	$(MAKE) $(SIDE_BY_SIDE) serving-env lint test-envs
	$(PYTEST_2) -m "not slow" $(ARGS)

test-quick: lint
	$(PYTEST_2) -m "not (slow or heavy or server or dryrun or triton)" $(ARGS)

test-all: test test-slow

# The tests with a time limit come first, so that a miss shows early. The profiler's need an idle machine, and each
# estimate needs a core. A test of real size leaves up to 7 GB in its process, which a worker would keep to the end.
# Each group runs also if an earlier one has failed.
test-slow:
	$(MAKE) $(SIDE_BY_SIDE) .venv-2.14/.installed .venv-faster/.installed $(TRITON_ENV)/.cuda release-envs test-envs
	-$(BIN)/hf download --quiet openai/whisper-tiny --include '*.json' '*.txt' '*.safetensors'
	$(PYTEST) $(SLOW) -k two_million $(ARGS) || failed=1; \
	$(PYTEST_2) $(SLOW) -k in_two_minutes --dist load $(ARGS) || failed=1; \
	$(PYTEST_2) $(SLOW) -k "not (in_two_minutes or two_million or test_real_size)" $(ARGS) || failed=1; \
	$(PYTEST) $(SLOW) -k test_real_size $(ARGS) || failed=1; \
	exit $${failed:-0}

test-envs: serving-env $(RELEASES_ENV)/sglang/.installed triton-env newest-env trained-weights

# Where the hub refuses a model, its tests skip.
trained-weights: $(VENV)/.tools
	-$(BIN)/hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct --include '*.json' merges.txt model.safetensors
	-$(BIN)/hf download --quiet rhasspy/piper-voices --include $(foreach voice,$(VOICES),'*/$(voice).*')
	-$(BIN)/hf download --quiet openai/whisper-base --include '*.json' '*.txt' '*.safetensors'

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	MYPYPATH=kernels $(BIN)/mypy kernels/*.py
	$(BIN)/lint-imports

check-deploy:
	scripts/check-deploy.sh

serving-env: $(SERVING_ENV)/.installed

triton-env: $(TRITON_ENV)/.installed

newest-env: $(NEWEST_ENV)/.installed

release-envs: $(foreach name,$(OTHER_RELEASES) sglang,$(RELEASES_ENV)/$(name)/.installed)

# torch goes in first and by itself, or pip may settle on a CUDA build, which torch-npu refuses.
$(VENV)/.installed: pyproject.toml constraints/torch-npu-2.13.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==2.13.0
	@TORCH_DEVICE_BACKEND_AUTOLOAD=0 $(BIN)/python -W ignore -c 'import sys, torch; torch.version.cuda and sys.exit( \
		"pip took a CUDA build of torch. Delete $(VENV) and point PIP_EXTRA_INDEX_URL at the CPU wheels of PyTorch.")'
	$(INSTALL) --editable ".[dryrun,piper]"
	touch $@

# qwen-tts, voxcpm and peft are the reference implementations for the parity tests. The first two import torchaudio, whose binaries are CUDA builds and go unused.
$(VENV)/.tools: $(VENV)/.installed
	$(INSTALL) --editable ".[dev]" accelerate einops librosa onnxruntime pydantic sox
	$(INSTALL) --no-deps qwen-tts voxcpm peft torchaudio
	rm -f $(VENV)/lib/*/site-packages/torchaudio/lib/*.so
	touch $@

$(SERVING_ENV)/.installed: pyproject.toml $(SERVING_PINS) scripts/serving-env.sh scripts/serving-env.lock
	scripts/serving-env.sh $(SERVING_ENV) $(SERVING_PINS)
	touch $@

$(RELEASES_ENV)/0.%/.installed: constraints/vllm-omni-0.%.txt scripts/release-env.sh | serving-env
	scripts/release-env.sh $(SERVING_ENV)/bin/python $(@D) 0.$*
	touch $@

$(RELEASES_ENV)/sglang/.installed: | serving-env
	$(SERVING_ENV)/bin/python -m pip install --quiet --no-deps --no-compile --target $(@D) sglang-omni==0.1.9 sglang==0.5.22
	touch $@

$(NEWEST_ENV)/.installed: $(VENV)/.installed scripts/newest-env.sh
	scripts/newest-env.sh $(NEWEST_ENV) $(VENV)
	touch $@

.venv-2.14/.installed: pyproject.toml scripts/torch-2.14-env.sh
	scripts/torch-2.14-env.sh $(@D) $(PYTHON)
	touch $@

.venv-faster/.installed: benchmarks/faster-qwen3-tts.txt $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) --requirement $<
	touch $@

$(TRITON_ENV)/.installed: $(VENV)/.tools constraints/triton.txt scripts/triton-env.sh
	scripts/triton-env.sh $(TRITON_ENV) $(VENV)
	touch $@

# Upstream Triton has the same import name as triton-ascend, so it gets a folder of its own, for PYTHONPATH.
$(TRITON_ENV)/.cuda: $(TRITON_ENV)/.installed
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D)/cuda --constraint constraints/triton.txt triton
	touch $@
