PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard lmlt_arch/engine/cpu/kernel/*.h lmlt_arch/engine/cpu/kernel/*.cpp)

.PHONY: install demo test slow-test runtimes gpu-test gpu-quick gpu-bundle lint options
.SECONDARY:

install: .venv/with-figures

demo: .venv/with-figures
	@$(BIN)/python tools/demo.py

test: .venv/with-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

slow-test: .venv/with-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow

# What else the export tests run in: chaiNNer's versions of ONNX, and onnxruntime-web.
runtimes: .venv/runtimes/ready

gpu-test: .venv/with-dev
	$(BIN)/python tools/gpu_test.py

gpu-quick: .venv/with-figures
	$(BIN)/python tools/gpu_test.py --quick

gpu-bundle: .venv/with-figures
	$(BIN)/python tools/gpu_bundle.py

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

.venv/runtimes/ready: | $(BIN)/python
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet onnxruntime==1.17.1 onnx==1.16.0 "numpy<2"
	npm install --prefix $(@D) --no-audit --no-fund --ignore-scripts onnxruntime-web@1.31.1
	touch $@
