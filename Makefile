PYTHON ?= python3
PORT ?= 8000
# Many tests wait for a worker or a lease, so even two cores keep three of them busy.
JOBS ?= 3
BIN := .venv/bin

.PHONY: demo test test-quick dbt lint format constraints

demo: .venv/.installed
	@TOWPATH_HOME="$${TOWPATH_HOME:-.towpath}" exec $(BIN)/towpath up --demo --port $(PORT)

# ARGS goes to pytest: make test ARGS="tests/engine -x"
test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses $(JOBS) --dist worksteal $(ARGS)

# Definitions, files, copies, planning, actions, permissions and the main pages, with no browser or worker.
QUICK := core permissions execution/actions execution/orchestration execution/test_runs.py \
	engine/definition engine/values engine/formats/read engine/transform engine/steps engine/load/test_copy_*.py \
	workflows/test_services.py runs/test_api.py runs/test_page_views.py alerts/test_incidents.py

test-quick:
	@$(MAKE) --no-print-directory test ARGS="$(addprefix tests/,$(QUICK)) -m 'not browser' $(ARGS)"

# dbt has an environment of its own, so that its pins do not constrain Towpath's. Its tests skip without it.
dbt: .venv/dbt/.installed

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/python manage.py makemigrations --check --dry-run --settings tests.support.settings
	$(BIN)/mypy

format: .venv/.installed-dev
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

# Pins what is installed now.
constraints:
	$(BIN)/pip list --format freeze --exclude towpath --exclude pip --exclude setuptools > constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Towpath needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/dbt/.installed: tests/support/dbt-requirements.txt | $(BIN)/pip
	@echo "Installing dbt into .venv/dbt..."
	@$(PYTHON) -m venv --without-pip .venv/dbt
	@$(BIN)/pip --python .venv/dbt/bin/python install --quiet --no-deps --no-compile --requirement $<
	@touch $@

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Towpath into .venv..."
	@$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Towpath and its test tools into .venv..."
	@$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/.installed
