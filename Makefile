PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
XLA_VENV ?= .venv-xla
UNSLOTH_VENV ?= .venv-unsloth

# The releases that the published figures come from. memfit itself takes others: see docs/quick-start.md.
TORCH ?= torch==2.13.0
TRANSFORMERS ?= transformers==5.27.1
UNSLOTH ?= unsloth==2026.10.9
TORCHTITAN ?= torchtitan==0.2.2
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu
INSTALL_CPU_TORCH = $(BIN)/pip install --quiet --no-deps '$(TORCH)+cpu'

# One file's tests stay in one process, so that they share its fixtures. Some run `memfit` and `python` by name.
WORKERS ?= 2
PYTEST = PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -n $(WORKERS) --dist loadfile

.PHONY: install demo test test-slow test-xla test-unsloth test-torchtitan lint reference benchmarks gpu-check

install: $(INSTALLED)

# Without a GPU, torch's CPU build saves several gigabytes. pip's own sources are asked for it first, then
# PyTorch's index. Where there is no such build, as on macOS, the last line installs the ordinary one.
$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	nvidia-smi -L >/dev/null 2>&1 || $(INSTALL_CPU_TORCH) 2>/dev/null \
		|| $(INSTALL_CPU_TORCH) --index-url $(TORCH_CPU_INDEX) 2>/dev/null || true
	$(BIN)/pip install --quiet '$(TORCH)' '$(TRANSFORMERS)' --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/memfit estimate llama-3.2-1b --device a100-80gb --batch 4,8,16,32,64 --seq 2048 --precision bf16

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

# torch_xla needs an older torch, so it has an environment of its own. It takes 7 GB.
$(XLA_VENV)/.installed: pyproject.toml
	test -x $(XLA_VENV)/bin/python || $(PYTHON) -m venv $(XLA_VENV)
	$(XLA_VENV)/bin/pip install --quiet --editable '.[xla]' pytest
	touch $@

test-xla: $(XLA_VENV)/.installed
	PJRT_DEVICE=CPU $(XLA_VENV)/bin/pytest tests/xla

# Unsloth pins older releases of transformers and TRL, so it has one too. It takes 7 GB.
$(UNSLOTH_VENV)/.installed: pyproject.toml
	test -x $(UNSLOTH_VENV)/bin/python || $(PYTHON) -m venv $(UNSLOTH_VENV)
	$(UNSLOTH_VENV)/bin/pip install --quiet --editable . '$(UNSLOTH)' pytest
	touch $@

test-unsloth: $(UNSLOTH_VENV)/.installed
	$(UNSLOTH_VENV)/bin/pytest tests/unsloth

# Each release of torchtitan goes with one of torch.
test-torchtitan: install
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/torchtitan/site-packages '$(TORCHTITAN)'
	$(BIN)/pip install --quiet tyro einops
	PYTHONPATH="$(abspath $(VENV))/torchtitan/site-packages" $(PYTEST) tests/torchtitan

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: install
	$(BIN)/python -m memfit.cli.reference > docs/reference.md

# Hours, on an idle machine. ARGS picks some, as in ARGS="savers chunked", and ARGS="all --quick" only tries them.
benchmarks: install
	$(BIN)/python -m benchmarks $(or $(ARGS),all) $(if $(OUT),--out "$(OUT)")

# It installs nothing, so that it starts on a machine with no network. It takes .venv's Python where there is one.
gpu-check:
	PATH="$(abspath $(BIN)):$$PATH" $(PYTHON) -m benchmarks gpu $(if $(OUT),--out "$(OUT)") $(ARGS)
