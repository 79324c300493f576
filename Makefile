PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: bench demo test quick score lint docs

# Exit status 1 means findings, which is what the demo is there to show.
demo: $(VENV)/.run
	$(BIN)/opparity check acosh F.avg_pool2d F.softmax sigmoid --target inductor --cases 400 || test $$? -eq 1

# Many tests start the command, which would otherwise compile the package each time.
test: lint
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

quick: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not slow"

# Some suites only: make score SCORE="traps honest"
score: $(VENV)/.dev
	$(BIN)/python benchmarks/corpus/rules.py $(SCORE)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/opparity ops --json | $(BIN)/python tests/helpers/operator_table.py docs/operators.md
	$(BIN)/python tests/helpers/cost_table.py docs/costs.md
	$(BIN)/python tests/helpers/rule_table.py docs/judge.md

# One at a time, or larger: make bench BENCH="inductor --operators 12"
bench: $(VENV)/.dev
	$(BIN)/python benchmarks/speed.py $(BENCH)
	$(if $(BENCH),,$(BIN)/python benchmarks/sizes.py)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev,cluster,dtensor,nvtx,opinfo,onnxruntime,openvino]"
	touch $@
