PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q -n 4 --dist worksteal

.PHONY: dist soak demo test test-all lint matrix torture torture-cutover torture-tenants clones migrations statements bench install

demo: install  ## replicate a busy shop between two throwaway servers
	$(BIN)/pgsub demo

test: lint  ## the short tests, those of the guarantees, and a share of the rest
	$(PYTEST) --quick

test-all: lint  ## 18 to 18, and the cases and Pagila from 14 to 18
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

matrix: install  ## the cases, with every version on each side
	$(PYTEST) tests/apply/test_cases.py --pairs 10:18,11:16,12:14,13:18,14:17,15:16,16:15,17:14,18:13

torture: install  ## FAULTS=1000 SEED=1
	$(BIN)/python tests/torture.py --faults $(or $(FAULTS),1000) --seed $(or $(SEED),1)

torture-tenants: install  ## ROUNDS=50 SEED=1
	$(BIN)/python tests/torture_tenants.py --rounds $(or $(ROUNDS),50) --seed $(or $(SEED),1)

torture-cutover: install  ## ROUNDS=300 SEED=1
	$(BIN)/python tests/torture_cutover.py --rounds $(or $(ROUNDS),300) --seed $(or $(SEED),1)

clones: install  ## CLONES=50, each from a random moment under load
	CLONES=$(or $(CLONES),50) $(PYTEST) tests/subscription/test_starts.py -k random_moment

migrations: install  ## follow the real migrations of procrastinate and Wagtail
	$(BIN)/python -m pip install -q -r requirements-migrations.txt
	$(BIN)/python -m pytest -q -s tests/real_migrations.py

statements: install  ## check what Wagtail, procrastinate, pgbench and any SCRIPTS send, from 13 to 13 and to 18
	$(BIN)/python -m pip install -q -r requirements-migrations.txt
	$(BIN)/python -m pytest -q -s tests/real_statements.py

bench: install  ## ONLY="tpcb copy" runs some of the workloads
	$(BIN)/python -m bench $(ONLY)

soak: install  ## MINUTES=30
	$(BIN)/python -m bench.soak $(MINUTES)

dist: install  ## the sdist, and from it a wheel with the compiled loop
	$(BIN)/python -m build

install: .venv/installed
	@$(BIN)/python -m compileall -q src

.venv/installed: pyproject.toml setup.py requirements-dev.txt src/pgsub/pg/protocol/_rows.pyx
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -r requirements-dev.txt -e .
	touch $@
