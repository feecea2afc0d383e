PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-all drills lint install wheel docs site lock

demo: install
	PYTHON=$(BIN)/python experiments/paper/schedules_digits.sh --out_dir runs/demo --report reports/demo

test: install
	$(PYTEST) -m "not drill"

drills: install
	$(PYTEST) -m drill

test-all: test drills

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint Dockerfile
	shellcheck --external-sources --source-path=SCRIPTDIR .ci/run experiments/common.sh experiments/*/*.sh

wheel: install
	$(BIN)/python -m hatchling build --target wheel

docs: install
	$(BIN)/python -m docs.settings_page > docs/settings.md

site: install
	$(BIN)/mkdocs build

install: $(VENV)/.installed

$(VENV)/.installed: requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' || \
		{ echo "The pins are for Python 3.11 and 3.12. Try: make PYTHON=python3.12"; exit 2; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-deps --requirement requirements.txt
	touch $@

# Needs uv. Existing pins stay unless pyproject.toml rules them out.
lock:
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 --quiet \
		--no-annotate --custom-compile-command "make lock" --output-file requirements.txt
