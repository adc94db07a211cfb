PYTHON ?= python3
BIN := .venv/bin

.PHONY: check test sweep lowest lint bench docs peers

check: .venv/installed
	$(BIN)/kvgate check $(ARGS)

test: .venv/installed
	$(BIN)/pytest -n 2 $(ARGS)

sweep: .venv/installed
	$(BIN)/pytest -n 2 -m sweep $(ARGS)

# A second environment, with the lowest versions that pyproject.toml allows. It takes 6 GB, because
# that torch is a CUDA build. `--upgrade --exact` undoes what an earlier run installed.
INSTALL_LOWEST := $(BIN)/uv pip install --quiet --python .venv/lowest --only-binary :all: \
	--resolution lowest-direct --requirements pyproject.toml
TEST_LOWEST := .venv/lowest/bin/python -m pytest tests/lowest_versions.py

lowest: .venv/installed .venv/peers/vllm .venv/peers/sglang
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv/lowest
	$(INSTALL_LOWEST) --upgrade --exact --extra jax --extra numpy --extra openvino
	$(TEST_LOWEST) -k 'not _extra'
	$(INSTALL_LOWEST) --extra engines
	$(TEST_LOWEST) -k engines_extra
	$(INSTALL_LOWEST) --extra model
	$(TEST_LOWEST) -k model_extra

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed .venv/peers/vllm
	$(BIN)/kvgate bench --source .venv/peers $(ARGS)

docs: .venv/installed
	$(BIN)/python docs/generate_api.py > .venv/api.md
	mv .venv/api.md docs/api.md

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Other projects' kernels, unpacked and not installed. The tests use those that are there.
peers: $(addprefix .venv/peers/,vllm sglang conch aiter) $(addprefix .venv/triton-,3.6 3.7 3.8)

# The tests compile the Hopper kernels with every supported Triton. The newest is installed.
.venv/triton-%: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ 'triton==$*.*'

RELEASE_vllm := vllm==0.35.0
RELEASE_sglang := sglang==1.0.1 --python-version 3.11 --platform manylinux_2_34_x86_64
RELEASE_conch := conch-triton-kernels==1.3
RELEASE_aiter := amd-aiter==0.1.7.post2.dev18
# This wheel names no author. With this hash, the files that run are those of ROCm/aiter.
SHA256_aiter := fe139d74438217c35e87e3b961166bac8db2d381eadccb371da2e63615f05a31

.venv/peers/%: | .venv/installed
	rm -rf .venv/wheels/$*
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --dest .venv/wheels/$* $(RELEASE_$*)
	$(if $(SHA256_$*),echo $(SHA256_$*) .venv/wheels/$*/*.whl | sha256sum --check --quiet)
	$(BIN)/python -m zipfile --extract .venv/wheels/$*/*.whl .venv/wheels/$*/unpacked
	mkdir -p .venv/peers
	mv .venv/wheels/$*/unpacked/$* $@
	rm -rf .venv/wheels/$*
