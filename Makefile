# Each target sets up what it needs in .venv. Pass options on with ARGS, as in: make test ARGS="-k relay"
PYTHON ?= python3
BIN := .venv/bin
# The tests mostly wait for their servers. WORKERS=0 runs them in one process.
WORKERS ?= 3

# `test` runs on one version of each framework, and `test-frameworks` repeats their tests on the other.
FRAMEWORKS := 'django~=5.2.0' 'sqlalchemy~=2.1.0'
OTHER_FRAMEWORKS := 'django~=6.0' 'sqlalchemy~=2.0.0'
OTHER := .venv/other

.PHONY: demo test test-frameworks lint bench soak

demo: .venv/.base
	$(BIN)/forebay demo $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest -n $(WORKERS) --dist loadgroup $(ARGS)

test-frameworks: $(OTHER)/.dev
	$(OTHER)/bin/python -m pytest tests/django_backend tests/sqlalchemy_engine $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m bench --chart docs/headline.svg $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m tests.soak $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]' $(FRAMEWORKS)
	@touch $@ .venv/.base

# Django 6 needs Python 3.12.
$(OTHER)/.dev: .venv/.dev
	python=$$($(BIN)/python -m testbed.python) && "$$python" -m venv $(OTHER)
	$(OTHER)/bin/pip install --quiet --editable '.[dev]' $(OTHER_FRAMEWORKS)
	@touch $@
