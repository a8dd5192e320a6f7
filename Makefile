# Each target sets up the virtual environment that it needs. PYTHON chooses the interpreter.
PYTHON ?= python3
# Keeps the servers of other loaders off the network.
OFFLINE ?= hack/offline

DEV := PATH="$(CURDIR)/.venv/bin:$$PATH"
ADD_EXTRA := $(DEV) python -m pip install --quiet --disable-pip-version-check --editable

.PHONY: help demo cluster-demo test lint format generate bench bench-details bench-scale bench-operator bench-gpu soak fuzz

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-15s %s\n", $$1, $$2}' Makefile

demo: .venv-demo/installed ## Train on two hosts from two workers, and kill a worker on the way
	@.venv-demo/bin/python examples/digits/demo.py

cluster-demo: ## The same on Kubernetes. CLUSTER=kind|local chooses the cluster
	@hack/cluster-demo

test: .venv/installed ## Run the whole suite. CLUSTER=kind|local|none chooses the cluster
	$(DEV) pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder --ignore tests/cluster
	$(DEV) hack/cluster test

lint: .venv/installed ## Check style, types, layering and scripts
	$(DEV) ruff check
	$(DEV) ruff format --check
	$(DEV) mypy
	$(DEV) lint-imports
	$(DEV) hack/lint-scripts

format: .venv/installed ## Fix what ruff can
	$(DEV) ruff check --fix-only
	$(DEV) ruff format

generate: .venv/installed ## Rewrite the protobuf modules, CRDs, manifests and API reference
	$(DEV) hack/generate-protos
	$(DEV) hack/generate-manifests

soak: .venv/installed ## Inject 1,000 faults and compare every byte; then kill a worker of tf.data service
	@$(DEV) $(OFFLINE) python -m benchmarks.soak

fuzz: .venv/installed ## Fuzz the parsers
	@$(ADD_EXTRA) '.[fuzz]'
	@$(DEV) python -m tests.fuzz

bench: build/tokenizer.json ## Race tf.data service, DataLoader, Grain and Ray Data, and measure the cost of TLS
	@$(ADD_EXTRA) '.[bench]'
	@$(DEV) $(OFFLINE) python -m benchmarks.peers --tokenizer $< --chart build/peers.svg
	@$(DEV) python -m benchmarks.delivery

bench-details: .venv/installed ## Measure start-up, memory, stalls, watching, files and the tf.data paths
	@$(DEV) python -m benchmarks.startup
	@$(DEV) python -m benchmarks.memory
	@$(DEV) python -m benchmarks.overhead
	@$(DEV) python -m benchmarks.stall
	@$(DEV) python -m benchmarks.files
	@$(DEV) $(OFFLINE) python -m benchmarks.tfdata

bench-scale: .venv/installed ## Measure the dispatcher and the scheduler with 512 simulated workers
	@$(DEV) python -m benchmarks.scale

bench-operator: .venv/installed ## Measure the operator with 500 resources on a real API server
	@$(DEV) hack/cluster run python -m benchmarks.operator_scale

bench-gpu: .venv/installed ## Measure copies to an NVIDIA GPU, and the stall beside PyTorch's loader
	@$(ADD_EXTRA) '.[cuda]'
	@$(DEV) python -m benchmarks.gpu

build/tokenizer.json: .venv/installed
	@mkdir -p $(@D)
	@$(DEV) python -c 'import tokenizers; tokenizers.Tokenizer.from_pretrained("distilbert/distilgpt2").save("$@")'

.venv/installed: EXTRA := dev
.venv-demo/installed: EXTRA := demo
.venv/installed .venv-demo/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Feedline needs Python 3.11 or later: try make PYTHON=python3.12")'
	@echo "Installing Feedline and its $(EXTRA) extra into $(@D). This takes a minute or two."
	@$(PYTHON) -m venv $(@D)
	@$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[$(EXTRA)]'
	@touch $@
