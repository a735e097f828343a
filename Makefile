PYTHON ?= python3
BIN := .venv/bin

.PHONY: lab test check test-oldest lint notebooks site

# Options for JupyterLab go in ARGS: make lab ARGS="--no-browser --port=9000"
lab: .venv/.lab
	$(BIN)/sparsegrad-lab $(ARGS)

# Two workers with a thread each. A file stays with one worker, as a lesson's cells must.
PARALLEL := -n 2 --dist loadfile --no-loadscope-reorder
test check test-oldest: export OMP_NUM_THREADS := 1
# The tests start many programs, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

test: .venv/.dev
	$(BIN)/pytest $(PARALLEL) $(ARGS)

# Lint and the library's tests: no lessons, labs or exercises, and nothing marked as slow.
check: lint
	$(BIN)/pytest $(PARALLEL) tests --ignore=tests/labs --ignore=tests/exercises -m "not slow" $(ARGS)

# The same tests on the oldest versions that pyproject.toml allows, in an environment of their own.
# Those of the homework and the site are skipped: nbgrader needs a newer JupyterLab.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -c .ci/oldest.txt -e ".[dev]"
	.venv-oldest/bin/pytest $(PARALLEL) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Run the lessons and store their outputs, which nbval compares and GitHub shows.
NOTEBOOKS ?= notebooks/*.ipynb
notebooks: .venv/.dev
	$(BIN)/jupyter nbconvert --to notebook --execute --inplace $(NOTEBOOKS) \
		--ExecutePreprocessor.store_widget_state=False \
		--ExecutePreprocessor.record_timing=False \
		--coalesce-streams

# The lessons, the manual and the package as a static site, in site/html. A broken link is an error.
site: .venv/.dev
	$(BIN)/sphinx-build -M html . site -c docs/site --fresh-env --fail-on-warning --quiet

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.lab: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[dev,homework,site]"
	touch $@ .venv/.lab
