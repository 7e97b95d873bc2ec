PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

# There are three virtual environments, because their versions conflict:
#   .venv         The generated code in mlagents-envs needs protobuf<3.21.
#   .venv-all     JAX, PyTorch, the trainers and RLlib. Their TensorBoard needs a newer protobuf.
#   .venv-lowest  The lower bounds in place of the newest versions, and NumPy 1 for Flatland.
# .venv-NAME has the extra dev-NAME, at the versions in constraints-NAME.txt.
OTHERS := all lowest

# What needs the newest games, Ray, mypy or MkDocs, and the slow tests of processes and signals.
NOT_ON_LOWEST := test_docs.py test_public_api.py test_types.py adapters/test_pettingzoo.py \
	testing/test_backends.py adapters/test_snapshots_of_physics.py rollouts/test_ray.py cli/test_interruptions.py \
	vector/test_faults.py vector/test_interrupts.py vector/test_ownership.py vector/test_starting.py \
	core/test_interrupts.py rollouts/test_interrupts.py
PICKLED_BY_NUMPY_2 := test_a_policy_executor_that_version

.PHONY: demo test test-all test-sweeps test-lowest lint docs benchmark

demo: $(VENV)/.games
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m 'not sweep'

test-sweeps: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m sweep

test-all: test test-sweeps test-lowest $(VENV)-all/.installed
	$(VENV)-all/bin/python -m pytest -q -n auto --dist loadfile \
		tests/simulators tests/trainers tests/beside/test_rllib.py

test-lowest: $(VENV)-lowest/.installed
	$(VENV)-lowest/bin/python -m pytest -q tests/beside/test_flatland.py
	$(VENV)-lowest/bin/python -m pytest -q -n auto --dist worksteal -m 'not sweep' \
		-k 'not $(PICKLED_BY_NUMPY_2)' \
		$(addprefix --ignore=tests/,$(NOT_ON_LOWEST))

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict --quiet

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks

# A stamp file for each extra, so that it is installed once.
$(VENV)/.games $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) '.[$*]'
	touch $@

# Most of what these install is never imported, so Python compiles the rest as it goes.
unexport PYTHONDONTWRITEBYTECODE
$(OTHERS:%=$(VENV)-%/.installed): $(VENV)-%/.installed: pyproject.toml constraints-%.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --constraint constraints-$*.txt \
		--editable '.[dev-$*]'
	touch $@
