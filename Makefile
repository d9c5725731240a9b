PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CPP := $(shell find templates/runtime tests/support -name '*.h' -o -name '*.hpp' -o -name '*.cpp' -o -name '*.cu*')

.PHONY: demo build test quick lint style current format benchmark compare

# The first import compiles the glue, and each kernel waits for its first call.
demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

build: $(VENV)/installed
	$(BIN)/opforge build

# It does not regenerate, so that a stale generated/ fails a test instead of being mended.
test: $(VENV)/installed
	$(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder

# The generator's tests, which compile nothing.
quick: $(VENV)/installed
	$(BIN)/pytest -m "not compiled" --ignore tests/library --ignore tests/runtime

lint: style current

style: $(VENV)/installed
	$(BIN)/black --check --quiet .
	$(BIN)/ruff check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

current: $(VENV)/installed
	$(BIN)/opforge generate --check

format: $(VENV)/installed
	$(BIN)/ruff check --fix-only --quiet --exclude generated .
	$(BIN)/black --quiet .
	$(BIN)/clang-format -i $(CPP)
	$(BIN)/opforge generate

# Shows how the working tree's generated code differs from that of the commit BASE.
BASE ?= HEAD
compare: $(VENV)/installed
	$(BIN)/python tools/compare_generated.py $(BASE)

benchmark: build
	$(BIN)/python -m benchmarks

$(VENV)/installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
