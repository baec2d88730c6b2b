PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
OLDEST_TRITON := $(VENV)/triton-3.6

# `make gpu` installs nothing. It takes the environment above if that exists, else the system's.
GPU_PYTHON ?= $(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON))
RESULTS ?= gpu-results

.PHONY: demo test lint gpu

demo: $(READY)
	$(BIN)/nlm train
	$(BIN)/nlm bench --quick

test: $(READY) $(OLDEST_TRITON)/.ready
	NLM_OLDEST_TRITON="$(abspath $(OLDEST_TRITON))" $(BIN)/pytest -n logical --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p nlm

gpu:
	"$(GPU_PYTHON)" -m nlm.bench.gpu --out "$(RESULTS)" $(if $(OP),--op $(OP)) $(ARGS)

# torch goes first and is pinned, so that nothing after it pulls in another build.
$(READY): pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[test,lint]"
	touch $@

$(OLDEST_TRITON)/.ready: | $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) "triton==3.6.0; sys_platform == 'linux'"
	mkdir -p $(@D) && touch $@
