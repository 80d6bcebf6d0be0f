PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard lmlt_arch/engine/cpu/kernel/*.h lmlt_arch/engine/cpu/kernel/*.cpp)

.PHONY: install demo test slow-test gpu-test lint options
.SECONDARY:

install: .venv/with-figures

demo: .venv/with-figures
	@$(BIN)/python tools/demo.py

test: .venv/with-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

slow-test: .venv/with-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow

gpu-test: .venv/with-dev
	$(BIN)/python tools/gpu_test.py

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# After a change to lmlt_arch/recipes/.
options: .venv/with-figures
	$(BIN)/basicsr init . --force

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/with-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python tools/install.py $* video
	touch $@ .venv/with-figures
