# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
export PATH := $(BIN):$(PATH)

.PHONY: serve test test-servers lint ruff proto install docs test-gpu test-gpu-compile lm-eval chaos parity test-install test-dashboards test-example
.PHONY: test-instruction-sets test-training test-firefox bench-adapters bench-experts bench-transformers
.PHONY: test-gguf test-modelopt test-release bench bench-behaviour bench-router bench-rows bench-telemetry offline-kit

serve: install
	exec shardline serve $(ARGS)

# Tests that start servers run one at a time, since a server takes every core. They often wait,
# which leaves time for mypy.
test: ruff
	pytest --numprocesses 2 --dist loadfile tests $(ARGS)
	$(MAKE) --jobs 2 lint test-servers

test-servers: .venv/.dev
	pytest integration-tests $(ARGS)

lint: ruff
	mypy
	lint-imports

ruff: .venv/.dev
	ruff check .
	ruff format --check .

test-gpu: .venv/.dev
	pytest -m gpu $(ARGS)

# Then again with the Triton of the oldest torch that pyproject.toml allows, which accepts less.
test-gpu-compile: .venv/.dev
	pytest -m "" tests/shards/backends/cuda/test_compile.py $(ARGS)
	pip install --quiet --no-deps --upgrade --target .venv/oldest-triton triton==3.5.0
	PYTHONPATH=.venv/oldest-triton pytest -m "" tests/shards/backends/cuda/test_compile.py $(ARGS)

chaos: .venv/.dev
	pytest -m "" -s integration-tests/test_recovery.py integration-tests/test_chaos.py \
		integration-tests/test_families.py integration-tests/test_soak.py \
		integration-tests/test_bit_exact.py integration-tests/test_fuzz.py $(ARGS)

parity: .venv/.dev
	pytest -m "" tests/shards/models/test_families.py integration-tests/test_parity.py \
		integration-tests/test_quantization.py integration-tests/test_images.py \
		integration-tests/test_t5.py $(ARGS)
	pytest -m "long and not gpu" tests/shards/backends/cuda/test_mixture.py \
		tests/shards/backends/cuda/test_exact.py tests/shards/worker/test_draft_head.py $(ARGS)

# LLAMA_CPP names a copy of llama.cpp's source, and its programs must be on PATH.
test-gguf: .venv/.dev
	pytest -m "" integration-tests/test_gguf_converter.py $(ARGS)

test-training: .venv/.dev
	pytest -m "" -s integration-tests/test_updates.py integration-tests/test_training.py $(ARGS)

test-release: .venv/.dev
	pytest -m "" integration-tests/release $(ARGS)

# The second line needs g++-aarch64-linux-gnu and qemu-user. The third needs ARM_PYTHON, a command
# that starts an Arm Python with torch and Shardline, such as one under qemu.
test-instruction-sets: .venv/.dev
	tests/shards/backends/cpu/digests/check.sh native
	tests/shards/backends/cpu/digests/check.sh aarch64
	pytest -m long tests/shards/backends/cpu/test_instruction_sets.py $(ARGS)

test-firefox: .venv/.dev
	pytest -m long integration-tests/pages $(ARGS)

test-install: .venv/.dev
	pytest -m long integration-tests/test_install.py $(ARGS)

test-dashboards: .venv/.dev
	pytest -m long integration-tests/test_dashboards.py $(ARGS)

test-example: .venv/.dev
	pytest -m long integration-tests/test_example.py $(ARGS)

test-modelopt: .venv/.dev
	$(PIP) nvidia-modelopt
	pytest -m long tests/shards/models/test_modelopt.py $(ARGS)

test-agents: .venv/.dev
	pytest -m "" -s integration-tests/test_agent_apis.py integration-tests/test_agent_clients.py $(ARGS)

CODEX_PREFIX ?= $(HOME)/.cache/shardline/codex
test-codex: .venv/.dev
	npm install --no-audit --no-fund --prefix $(CODEX_PREFIX) @openai/codex@0.177.3
	CODEX_PREFIX=$(CODEX_PREFIX) pytest -m long integration-tests/test_codex.py $(ARGS)

lm-eval: .venv/.dev
	$(PIP) "lm-eval[api]"
	pytest -m long integration-tests/test_lm_eval.py $(ARGS)

bench: install
	python -m shardline_bench.compare $(ARGS)

bench-behaviour: install
	python -m shardline_bench.behaviour $(ARGS)

bench-router: install
	python -m shardline_bench.router $(ARGS)

bench-telemetry: .venv/.dev
	python -m shardline_bench.telemetry_cost $(ARGS)

bench-adapters: install
	python -m shardline_bench.adapters $(ARGS)

bench-experts: install
	python -m shardline_bench.experts $(ARGS)

bench-transformers: install
	python -m shardline_bench.against_transformers $(ARGS)

bench-rows: .venv/.dev
	python -m shardline_bench.rows $(ARGS)

offline-kit: .venv/.tools
	PYTHONPATH=bench python -m shardline_bench.offline.kit $(ARGS)

docs: install
	python -m shardline_launcher.config.manual docs/flags.md

# tests/test_proto.py passes OUT, to check that the committed stubs are current.
OUT ?= proto
proto: .venv/.dev
	python -m grpc_tools.protoc -Iproto --python_out=$(OUT) --grpc_python_out=$(OUT) \
		--mypy_out=$(OUT) --mypy_grpc_out=$(OUT) shardline_proto/shard.proto
	python -m grpc_tools.protoc -Iproto --python_out=$(OUT) --mypy_out=$(OUT) \
		shardline_proto/kserve.proto

install: .venv/.shardline

.venv/.tools: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	$(PIP) --group build
	touch $@

.venv/.shardline: .venv/.tools $(shell find shards/csrc -type f)
	$(PIP) --no-build-isolation --config-settings build-dir=build/kernels --editable ".[quantize,images,onnx]"
	touch $@

# Two clients pin an old huggingface_hub and an old protobuf, which they do not need. Of autoawq
# and auto-round the tests need only the packers, and of trl its clients.
.venv/.dev: .venv/.tools | install
	$(PIP) --group dev
	$(PIP) --no-deps text-generation tritonclient autoawq==0.2.7.post3 auto-round==0.16.1 trl
	$(PIP) --no-deps --upgrade --target .venv/mistral-common mistral-common # for its tokenizer files
	touch $@
