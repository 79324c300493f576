PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: bench demo test quick score lint docs overloads lowest test-oneflow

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

# OneFlow needs Python 3.10 and 4 GB, so it has an environment of its own.
NVIDIA := $(CURDIR)/.oneflow/lib/python3.10/site-packages/nvidia
test-oneflow: $(VENV)/.dev .oneflow/.done
	ONEFLOW_PYTHON=$(CURDIR)/.oneflow LD_LIBRARY_PATH=$(NVIDIA)/cudnn/lib:$(NVIDIA)/cublas/lib \
		$(BIN)/pytest tests/targets/test_frameworks.py -k test_oneflow

.oneflow/.done:
	micromamba create --yes --prefix $(CURDIR)/.oneflow --channel conda-forge python=3.10 pip
	.oneflow/bin/pip install --no-deps oneflow==0.9.0 nvidia-cudnn-cu11==8.5.0.96 nvidia-cublas-cu11==11.10.3.66
	.oneflow/bin/pip install "numpy<1.24" "protobuf<4" tqdm requests pillow rich
	touch $@

# The quick tests, with each dependency but PyTorch at the lower bound that pyproject.toml gives it.
lowest: $(VENV)/.dev
	rm -rf .lowest
	$(BIN)/python -m pip install --quiet --no-deps --target .lowest $$($(BIN)/python tests/helpers/lowest.py)
	PYTHONPATH=$(CURDIR)/.lowest $(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not slow"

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
	$(BIN)/python tests/helpers/option_table.py docs/options.md

overloads: $(VENV)/.dev
	$(BIN)/python tests/helpers/overload_table.py src/opparity/_catalog/overloads.txt

# One at a time, or larger: make bench BENCH="inductor --operators 12"
bench: $(VENV)/.dev
	$(BIN)/python benchmarks/speed.py $(BENCH)
	$(if $(BENCH),,$(BIN)/python benchmarks/sizes.py)
	$(if $(BENCH),,$(INSTALL) . transformers && $(BIN)/python benchmarks/pairs/score.py cost)
	$(if $(BENCH),,$(BIN)/python benchmarks/locate_pretrained.py large whisper onnxruntime)
	$(if $(BENCH),,$(BIN)/python benchmarks/locate_pretrained.py large smollm export)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev,cluster,dtensor,jax,mlx,nvtx,opinfo,onnxruntime,openvino,triton]"
	touch $@
