BIN := .venv/bin
# pip relays setuptools' notice about editable installs even with --quiet.
PIP := PYTHONWARNINGS="ignore:Editable installation" $(BIN)/python -m pip
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: study ui test test-quick check install venv upgrade

study: install  ## The demo, or with ARGS="--data photos/" a study of your own
	$(BIN)/lpsearch study $(ARGS)

ui: install
	$(BIN)/lpsearch ui $(ARGS)

test: install
	$(PYTEST) $(ARGS)

test-quick: install
	$(PYTEST) -m "not slow" $(ARGS)

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/pyright

# The stamp holds the inputs of the last install. Timestamps would not do, as make reads them
# before the venv target can replace .venv.
install: venv
	@cat pyproject.toml constraints.txt | cmp -s - .venv/installed || { \
	  echo "Installing the versions in constraints.txt. The first install takes minutes." >&2 && \
	  $(PIP) install --quiet --constraint constraints.txt --upgrade pip && \
	  $(PIP) install --quiet --constraint constraints.txt --build-constraint constraints.txt \
	    --editable ".[dev]" && \
	  cat pyproject.toml constraints.txt >.venv/installed; }

venv:
	@sh scripts/create_venv.sh

upgrade:  ## Pin the latest versions that pyproject.toml allows, and test them
	rm -rf .venv
	sh scripts/create_venv.sh
	$(PIP) install --quiet --upgrade pip
	$(PIP) install --quiet --editable ".[dev]"
	$(PIP) list --format freeze --exclude-editable >.venv/constraints.txt
	sed 's/+.*//' .venv/constraints.txt >constraints.txt
	$(PIP) list --outdated
	$(MAKE) check test
