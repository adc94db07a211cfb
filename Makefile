PYTHON ?= python3
BIN := .venv/bin

.PHONY: check test lint bench

check: .venv/installed
	$(BIN)/kvgate check $(ARGS)

test: .venv/installed
	$(BIN)/pytest -n 2 $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed .venv/peers/vllm
	$(BIN)/kvgate bench --source .venv/peers $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# vLLM, unpacked and not installed. The tests use it if it is there.
.venv/peers/vllm: | .venv/installed
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --dest .venv/wheels vllm==0.35.0
	$(BIN)/python -m zipfile --extract .venv/wheels/vllm-0.35.0-*.whl .venv/peers
