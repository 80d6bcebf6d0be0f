ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := .venv/Scripts
else
PYTHON ?= python3
BIN := .venv/bin
endif
VENV := .venv/pyvenv.cfg
BUILD_INPUTS := pyproject.toml setup.py $(wildcard lmlt_arch/engine/cpu/kernel/*.h lmlt_arch/engine/cpu/kernel/*.cpp)
TEST_WEIGHTS := $(patsubst %,experiments/pretrained_models/%.pth,LMLT_Tiny_x2 LMLT_Tiny_x3 LMLT_Tiny_x4 ESCANet_Base_x3)
TEST_SETS := datasets/benchmark/Set5 datasets/benchmark/Set14
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: install demo test slow-test test-data runtimes gpu-test gpu-quick gpu-bundle lint options
.SECONDARY: .venv/with-figures .venv/with-dev

install: .venv/with-figures

demo: .venv/with-figures
	@$(BIN)/python tools/demo.py

test: .venv/with-dev
	$(PYTEST) -m "not slow"

slow-test: .venv/with-dev
	$(PYTEST) -m slow

# What some tests need and the repository may not hold: the authors' weights, Set5 and Set14.
test-data: $(TEST_WEIGHTS) $(TEST_SETS)

$(TEST_WEIGHTS) $(TEST_SETS): | .venv/with-dev
	$(BIN)/basicsr download $(basename $(@F))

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

# After a change to lmlt_arch/recipes/, or to the keys of an option file.
options: .venv/with-figures
	$(BIN)/python tools/option_schema.py
	$(BIN)/basicsr init . --force

$(VENV):
	$(PYTHON) -m venv .venv

.venv/with-%: $(BUILD_INPUTS) | $(VENV)
	$(BIN)/python tools/install.py $* video
	touch $@ .venv/with-figures

.venv/runtimes/ready: | $(VENV)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet onnxruntime==1.17.1 onnx==1.16.0 "numpy<2"
	npm install --prefix $(@D) --no-audit --no-fund --ignore-scripts onnxruntime-web@1.31.1
	touch $@
