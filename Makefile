PYTHON ?= python3
NEWEST_PYTHON ?= python3.12
PREVIOUS_JAX := 0.11
BIN := .venv/bin
UV := $(BIN)/uv --quiet
PYTEST_OPTIONS := -q -n 2 --dist loadgroup --no-loadscope-reorder
RATINGS := "$(CURDIR)/examples/movielens/ratings.csv.gz"
# Prefixes a command that must not import from the checkout.
IN_TEMPORARY_DIRECTORY := directory=$$(mktemp -d) && trap 'rm -r "$$directory"' EXIT && cd "$$directory" &&

# uv compiles no bytecode, so every process that a test starts would otherwise compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs test-newest test-oldest install-newest install-oldest

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed-dev
	$(BIN)/pytest $(PYTEST_OPTIONS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

# The kernels interpreted under the newest JAX and compiled under the two newest, and the commands of a built wheel.
test-newest: export JAX_PLATFORMS = cpu
test-newest: install-newest
	.venv-previous/bin/pytest -q tests/ops/test_compilation.py
	.venv-newest/bin/pytest -q -n 2 --dist worksteal tests/ops \
		tests/training/test_train_step.py::test_step_lowers_for_accelerators
	$(IN_TEMPORARY_DIRECTORY) "$(CURDIR)/.venv-newest/bin/jaxrec" train $(RATINGS) --epochs 1 --set dim=16 --out model \
		&& "$(CURDIR)/.venv-newest/bin/jaxrec" recommend model --history 1,2,3 -k 3

# The lower bounds of pyproject.toml, with a few tests that use every dependency.
test-oldest: export JAX_PLATFORMS = cpu
test-oldest: install-oldest
	.venv-oldest/bin/pytest -q tests/serving/test_format_compatibility.py tests/engine/test_callbacks.py \
		tests/test_filesystem.py tests/data/test_datasets.py tests/data/test_text_embeddings.py
	$(IN_TEMPORARY_DIRECTORY) "$(CURDIR)/.venv-oldest/bin/jaxrec" compare $(RATINGS) \
		--models nextitnet,ials,item-knn --epochs 1 --set dim=16 --out comparison

install-newest: | $(BIN)/uv
	$(UV) venv --clear --python $(NEWEST_PYTHON) .venv-previous
	$(UV) pip install --python .venv-previous --reinstall-package jaxrec . "jax[cuda13]==$(PREVIOUS_JAX).*" pytest pytest-xdist
	$(UV) venv --clear --python $(NEWEST_PYTHON) .venv-newest
	$(UV) pip install --python .venv-newest . "jax[cuda13]" pytest pytest-xdist

install-oldest: | $(BIN)/uv
	$(UV) venv --clear --python $(BIN)/python .venv-oldest
	$(UV) pip install --python .venv-oldest --resolution lowest-direct -e ".[tune,tensorboard,text]"
	$(UV) pip install --python .venv-oldest onnx pandas pytest pytest-xdist

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q uv

.venv/installed: pyproject.toml | $(BIN)/uv
	$(UV) pip install --python .venv -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/uv
	$(UV) pip install --python .venv -e ".[dev,docs]"
	touch $@
