# Each target sets up what it needs in $(VENV). To pick a torch: make test TORCH=torch==2.11.0
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
BIN := $(VENV)/bin
WHEEL_TOOLS := $(VENV)-wheel
NATIVE := CMakeLists.txt setup.py pyproject.toml csrc/cuda/command_list.h $(wildcard csrc/cpu/* csrc/cells/*)
# A worker a core, each on one thread. Tests of threading ask for their own.
TEST_PYTHON := OMP_NUM_THREADS=1 $(BIN)/python
PYTEST := -m pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test quick-test gpu-test quick-gpu-test lint wheel

demo: $(VENV)/installed-demo
	$(BIN)/python examples/demo.py

test: $(VENV)/installed-test
	$(TEST_PYTHON) $(PYTEST)

quick-test: $(VENV)/installed-test
	$(TEST_PYTHON) $(PYTEST) -m "not slow"

# The tests that need a GPU, on a simulated one. With a real one, `make test` runs them.
gpu-test: $(VENV)/installed-test
	$(TEST_PYTHON) -m tests.simulated_gpu $(PYTEST) -m gpu

quick-gpu-test: $(VENV)/installed-test
	$(TEST_PYTHON) -m tests.simulated_gpu $(PYTEST) -m "gpu and not slow"

lint: $(VENV)/installed-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	git ls-files '*.h' '*.cpp' '*.cu' | xargs $(BIN)/clang-format --dry-run --Werror
	$(BIN)/mypy

# For this Python, and for any Linux whose C and C++ libraries are as new as this one's.
wheel: $(WHEEL_TOOLS)/bin/auditwheel
	rm -rf build/wheel
	$(WHEEL_TOOLS)/bin/python -m build --outdir build/wheel
	PATH="$(abspath $(WHEEL_TOOLS))/bin:$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

$(WHEEL_TOOLS)/bin/auditwheel:
	$(PYTHON) -m venv $(WHEEL_TOOLS)
	$(WHEEL_TOOLS)/bin/pip install build patchelf auditwheel

# One test reads CuTe's fragment layouts from nvidia-cutlass, and needs none of its dependencies.
$(VENV)/installed-%: $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install "$(TORCH)" --editable ".[$*]"
	$(if $(filter test,$*),$(BIN)/pip install --no-deps nvidia-cutlass==4.2.0.0)
	touch $@
