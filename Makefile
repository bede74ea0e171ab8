# Every target does its own set-up in .venv. The first compiles llama.cpp, which takes minutes,
# unless the folder DIST has its wheels.
#
#   make run MODEL=owner/repo:Q4_K_M ARGS="--port 8081"
#   make run AGENT=pi            (starts that agent on the model, with `strata launch`)
#   make run BACKEND=vulkan      (auto, cpu, cuda, rocm, vulkan, metal or rpc; the choice is kept)
#   make dist                    (wheels that need no compiler; BACKEND=vulkan or cuda adds one)

PYTHON ?= python3
JOBS ?= auto
DIST ?= dist
TOOLCHAIN ?= $(if $(shell command -v micromamba),conda,system)
BIN := .venv/bin
TOOLS := target/dist/tools
CORE := Cargo.toml $(shell find rust -name '*.rs')
DEVICE_TESTS := $(addprefix tests/,devices engine/test_properties.py engine/test_drafts.py engine/test_head.py vision/test_properties.py)

export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell getconf _NPROCESSORS_ONLN)

.PHONY: run test test-full lint backend test-device test-clients test-trained bench bench-core soak dist test-dist

# The agent may run make itself, which must not take this one's variables.
run: .venv/installed
	@unset MAKEFLAGS MAKELEVEL AGENT MODEL ARGS; exec $(BIN)/strata $(if $(AGENT),launch "$(AGENT)",serve) $(if $(MODEL),"$(MODEL)") $(ARGS)

test: .venv/installed-dev
	cargo test --quiet
	$(BIN)/pytest -n $(JOBS) --dist loadscope --no-loadscope-reorder $(ARGS)

test-full:
	STRATA_TEST_FULL=1 $(MAKE) test

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	cargo fmt --check
	PYO3_PYTHON=$(abspath $(BIN)/python) cargo clippy --all-targets --all-features -- -D warnings

test-device: .venv/installed-dev
	STRATA_TEST_DEVICE=1 $(BIN)/pytest $(DEVICE_TESTS) $(ARGS)

test-clients: .venv/installed-dev .venv/installed-clients
	$(BIN)/pytest tests/clients $(ARGS)

test-trained: .venv/installed-dev
	$(BIN)/pytest tests/trained $(ARGS)

bench: .venv/installed-bench
	$(BIN)/python -m benches $(ARGS)

bench-core: .venv/installed-dev
	$(BIN)/pytest benches $(ARGS)

# In a mount namespace of its own, for a small disk that it can fill.
soak: .venv/installed-dev
	unshare --user --map-root-user --mount $(BIN)/python -m benches.soak $(ARGS)

dist: $(TOOLS)/installed
	@$(foreach name,cpu $(filter-out cpu,$(BACKEND)),PATH="$(abspath $(TOOLS))/bin:$$PATH" \
	  PYTHONPATH=python/strata/system python wheels/build.py "$(DIST)" $(TOOLCHAIN) $(name) &&) ls "$(DIST)"

test-dist: .venv/installed-dev .venv/installed-wheels
	DIST="$(DIST)" $(BIN)/pytest tests/wheels $(ARGS)

$(TOOLS)/installed: wheels/requirements.txt
	$(PYTHON) -m venv $(TOOLS)
	$(TOOLS)/bin/pip install --requirement $<
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Strata needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

backend: | $(BIN)/pip
	@DIST="$(DIST)" $(BIN)/python -P python/strata/system/backends.py .venv/backend $(BACKEND)

# The install is editable, so only a change to the Rust core or to the dependencies repeats it.
.venv/installed: pyproject.toml $(CORE) | backend
	$(BIN)/pip install --editable .
	@touch $@

# An extra of pyproject.toml.
.venv/installed-%: pyproject.toml | .venv/installed
	$(BIN)/pip install --editable '.[$*]'
	@touch $@
