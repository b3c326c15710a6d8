PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
CXX_SOURCES := $(wildcard plugins/native/*.cpp plugins/native/*.h plugins/cuda/*.cuh tests/native/*.cpp)

.PHONY: demo test lint typecheck format

demo: $(INSTALLED)
	$(BIN)/python scripts/demo.py

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses auto --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

typecheck: $(INSTALLED)
	$(BIN)/mypy -p bnnrt
	$(BIN)/mypy scripts

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

$(INSTALLED): pyproject.toml CMakeLists.txt $(wildcard plugins/native/*)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
