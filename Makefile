# Each target sets up what it needs in .venv.
PYTHON ?= python3
# Tests start many processes, each of which would otherwise compile torch again.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin
# Tests need one architecture, to show that the CUDA kernels build. Its PTX runs on later cards.
export TORCH_CUDA_ARCH_LIST ?= 7.5+PTX
NATIVE_SOURCES := $(shell find csrc -type f)
NATIVE_TESTS := $(wildcard python_tests/emulation/*/*.h python_tests/emulation/*/*.cpp)

.PHONY: demo test test-oldest test-arm lint format docs wheel gpu-check

demo: .venv/.built
	$(BIN)/rdfml demo

test: .venv/.built .venv/.dev
	RDFML_BACKEND=native $(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

# The ops and fusion on the oldest torch that is promised, less the slowest few tests.
test-oldest: .venv/.built .venv/.dev .venv/oldest
	PYTHONPATH=.venv/oldest $(MAKE) test ARGS="python_tests/ops python_tests/fusion -m 'not large and not hub' -k 'not inductor' $(ARGS)"

test-arm: .venv/.built .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" bash python_tests/emulation/arm/run $(ARGS)

lint: .venv/.built .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES) $(NATIVE_TESTS)

format: .venv/.dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE_SOURCES) $(NATIVE_TESTS)

docs: .venv/.built .venv/.dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs/site --doctree-dir build/doctrees . build/site
	cp build/site/README.html build/site/index.html

wheel:
	PYTHON=$(PYTHON) bash .ci/fresh-install $(ARGS)

# Uses the machine's own Python and torch, since it may have no network.
gpu-check:
	PYTHON=$(PYTHON) bash .ci/gpu-check $(STAGES)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.tools: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --no-compile torch pybind11 scikit-build-core cmake ninja
	touch $@

# It lies over the usual torch, and shares its dependencies.
.venv/oldest: | .venv/.tools
	$(BIN)/pip install -q --no-compile --no-deps --target $@ torch==2.11.0 torchvision==0.26.0

# Without isolation, torch is installed once and rebuilds are incremental.
INSTALL := PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install -q --no-compile --no-build-isolation -Cbuild-dir=build

.venv/.built: .venv/.tools CMakeLists.txt $(wildcard cmake/*) $(NATIVE_SOURCES)
	$(INSTALL) -e .
	touch $@

.venv/.dev: .venv/.tools | .venv/.built
	$(INSTALL) -e ".[dev]"
	touch $@
