PYTHON ?= python3
VENV ?= .venv
# Any release from 2.11 to 2.14 works. For another build: make test TORCH='torch --index-url ...'
TORCH ?= torch==2.13.0
BIN = $(VENV)/bin

.PHONY: demo test test-gpu lint check-wheel

demo: $(VENV)/installed
	$(BIN)/corellm generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --temperature 0 \
		--max-tokens 60 "Explain gravity in one sentence."

test: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

test-gpu: $(VENV)/installed
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(BIN)/pytest -q -m gpu

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-wheel: $(VENV)/installed
	bash .ci/check-wheel $(BIN)/python

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
