PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test bench lint format docs lock

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_OPTIONS) --constraint requirements.lock --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	rm -rf .demo
	$(BIN)/loraguard demo --out .demo

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist worksteal

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.scanning

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

docs: $(INSTALLED)
	$(BIN)/python docs/generate_references.py

# Pins what .venv holds. A build tag such as +cpu is dropped, so that any build of torch will do.
lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//' > requirements.lock
