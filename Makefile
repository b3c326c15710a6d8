PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
CXX_SOURCES := $(shell find examples plugins tests -name '*.cpp' -o -name '*.h' -o -name '*.cuh')

.PHONY: demo test test-gpu lint typecheck format

demo: $(INSTALLED)
	$(BIN)/python scripts/demo.py

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses auto --dist worksteal

# The tests that watch the GPU's memory need it to themselves.
test-gpu: $(INSTALLED)
	$(BIN)/python -m pytest -m gpu --numprocesses auto --dist worksteal --ignore tests/hosts/test_endurance.py
	$(BIN)/python -m pytest tests/hosts/test_endurance.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

typecheck: $(INSTALLED)
	$(BIN)/mypy -p bnnrt
	$(BIN)/mypy scripts

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

# qonnx comes without its dependencies, since its onnxruntime would overwrite onnxruntime-gpu.
$(INSTALLED): pyproject.toml CMakeLists.txt $(shell find plugins/native -type f)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --no-compile --no-deps 'qonnx==1.0.*'
	touch $@
