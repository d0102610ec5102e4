PYTHON ?= python3
BIN := .venv/bin
# uv finds or downloads the Python in .python-version. If uv is missing, any $(PYTHON) installs it into .uv.
UV := $(or $(shell command -v uv),.uv/bin/uv)
CREATED := .venv/.created
INSTALLED := .venv/.installed
PEER ?= .venv/peer/bin/python
SHAPES := data/shapes/ImageSets/Main/val.txt

# DATA reaches the shell as a variable, so it stays text. ARGS is written as on a command line.
override DATA := $(value DATA)
override ARGS := $(value ARGS)
export DATA
export MLFLOW_DISABLE_TELEMETRY ?= true

ifneq ($(DATA),)
OPTIONS := --data="$$DATA" $(ARGS)
else ifneq ($(filter --data --data=% --config --config=%,$(ARGS)),)
OPTIONS := $(ARGS)
else
OPTIONS := --config configs/shapes.yaml --data=data/shapes $(ARGS)
TRIALS ?= 8
train tune train-cluster tune-cluster: $(SHAPES)
endif

.DEFAULT_GOAL := help
.PHONY: help install train tune ui cluster-up cluster-down train-cluster tune-cluster \
	test test-cluster test-gpu lint bench bench-gpu

help: ## Show this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-14s %s\n", $$1, $$2 }' Makefile
	@echo
	@echo '  DATA=PATH names your dataset; without it, generated shapes are used. ARGS="--epochs 50" adds flags.'

install: $(INSTALLED) ## Create .venv and install the project in it

train: $(INSTALLED) ## Train on this machine
	$(BIN)/yolo-ray train $(OPTIONS)

tune: $(INSTALLED) ## Search for settings on this machine, in TRIALS trials
	$(BIN)/yolo-ray tune $(TRIALS:%=--trials %) $(OPTIONS)

ui: $(INSTALLED) ## Browse the runs in MLflow, at http://127.0.0.1:5000
	@mkdir -p runs
	@$(BIN)/python -m pipelines.tracking.relocation runs
	MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false $(BIN)/mlflow server --host 127.0.0.1 --workers 1 \
		--backend-store-uri sqlite:///runs/mlflow.db --no-serve-artifacts --default-artifact-root runs/mlflow $(ARGS)

cluster-up: $(INSTALLED) ## Start the local cluster: Ray, MLflow and S3 on loopback
	$(BIN)/python -m pipelines.local_cluster up

cluster-down: $(INSTALLED) ## Save the local cluster's bucket to disk, and stop it
	$(BIN)/python -m pipelines.local_cluster down

train-cluster: $(INSTALLED) ## Train as a Ray job at RAY_ADDRESS, or else on the local cluster
	$(BIN)/python -m pipelines.submit train $(OPTIONS)

tune-cluster: $(INSTALLED) ## Search as a Ray job, in the same way
	$(BIN)/python -m pipelines.submit tune $(TRIALS:%=--trials %) $(OPTIONS)

test: $(INSTALLED) ## Run the tests that need no cluster and no GPU
	$(BIN)/pytest $(ARGS)

test-cluster: $(INSTALLED) ## Run the slow tests, on real Ray, MLflow and S3 processes
	$(BIN)/pytest -m cluster $(ARGS)

test-gpu: $(INSTALLED) ## Run the tests that need a CUDA device
	$(BIN)/pytest -m gpu $(ARGS)

lint: $(INSTALLED) ## Check style, import layers and types
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

bench: $(INSTALLED) $(PEER) ## Time every job on this machine's CPUs, beside the peer
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m benchmarks runs/bench --peer $(PEER) $(ARGS)

bench-gpu: $(INSTALLED) $(PEER) ## Time training and prediction on one GPU, beside the peer
	$(BIN)/python -m benchmarks.gpu runs/bench --peer $(PEER) $(ARGS)

# The peer is AGPL, and never a dependency. It gets the same torch, in an environment of its own.
.venv/peer/bin/python: | $(INSTALLED)
	$(UV) venv --quiet .venv/peer
	$(UV) pip install --compile-bytecode --python $@ ultralytics==8.4.190 $$($(UV) pip freeze --python .venv | grep -E '^torch(vision)?==') \
		|| { rm -r .venv/peer; exit 1; }

$(INSTALLED): pyproject.toml $(CREATED) | $(UV)
	$(UV) pip install --compile-bytecode --python .venv --editable '.[dev]'
	@touch $@

$(CREATED): .python-version | $(UV)
	$(UV) venv --clear --seed .venv
	@touch $@

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv

$(SHAPES): | $(INSTALLED)
	$(BIN)/python -m yolo_core.datasets.synthetic data/shapes
