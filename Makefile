PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-all lint docs benchmark compare-release

demo: $(VENV)/.games
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --dist loadgroup

# JAX and PyTorch are large, so the tests that need them have an environment of their own.
test-all: test $(VENV)-all/.dev-all
	$(VENV)-all/bin/python -m pytest -q -n auto --dist loadfile tests/simulators

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict --quiet

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks

compare-release: $(VENV)/.dev
	$(BIN)/python -m tests.release.compare

# A stamp file for each extra, so that it is installed once.
$(VENV)/.games $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) '.[$*]'
	touch $@

$(VENV)-all/.dev-all: pyproject.toml constraints-all.txt
	test -x $(VENV)-all/bin/python || $(PYTHON) -m venv $(VENV)-all
	$(VENV)-all/bin/python -m pip install --quiet --constraint constraints-all.txt --editable '.[dev-all]'
	touch $@
