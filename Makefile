PYTHON ?= python3
BIN := .venv/bin
FOR_RUNS := .venv/installed-for-runs
INSTALLED := .venv/installed
OUT := $(CURDIR)/runs/$(shell date +%Y%m%d-%H%M%S)-fedavg

.PHONY: run test lint

# Against a SuperLink of its own, since Flower's would stay behind as a daemon.
# `flwr run` exits with 0 even when the run failed, hence the second line.
run: $(FOR_RUNS)
	$(BIN)/python -m fedbloom.engines.superlink flwr run . --stream --run-config 'out="$(OUT)"'
	@test -f "$(OUT)/model.pt"

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(FOR_RUNS): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable .
	touch $@

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@ $(FOR_RUNS)
