# Each target sets up the virtual environment that it needs. PYTHON chooses the interpreter.
PYTHON ?= python3

DEV := PATH="$(CURDIR)/.venv/bin:$$PATH"

.PHONY: help demo cluster-demo test lint format generate bench bench-operator bench-gpu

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

bench: .venv/installed ## Measure delivery, start-up, memory, stalls, watching, files and tf.data
	@$(DEV) python -m benchmarks.delivery
	@$(DEV) python -m benchmarks.startup
	@$(DEV) python -m benchmarks.memory
	@$(DEV) python -m benchmarks.overhead
	@$(DEV) python -m benchmarks.stall
	@$(DEV) python -m benchmarks.files
	@$(DEV) python -m benchmarks.tfdata

bench-operator: .venv/installed ## Measure the operator with 500 resources on a real API server
	@$(DEV) hack/cluster run python -m benchmarks.operator_scale

bench-gpu: .venv/installed ## Measure copies to an NVIDIA GPU, and the stall beside PyTorch's loader
	@$(DEV) python -m pip install --quiet --disable-pip-version-check --editable '.[cuda]'
	@$(DEV) python -m benchmarks.gpu

.venv/installed: EXTRA := dev
.venv-demo/installed: EXTRA := demo
.venv/installed .venv-demo/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Feedline needs Python 3.11 or later: try make PYTHON=python3.12")'
	@echo "Installing Feedline and its $(EXTRA) extra into $(@D). This takes a minute or two."
	@$(PYTHON) -m venv $(@D)
	@$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[$(EXTRA)]'
	@touch $@
