PYTHON ?= python3
VENV ?= .venv
SWEEP ?= 20
NEW_TRITON ?= 3.9
NEW_PYTHON ?= 3.15
# The tests that run on that Python too. They may import NumPy, SciPy, pandas and xarray.
ON_NEW_PYTHON := $(patsubst %,tests/*/test_%.py,as_python bodies capture capture_errors \
	capture_changes capture_jit warm_start results plain_folds)
RANDOM := $(patsubst %,tests/*/test_%.py,layouts compile_random compile_drivers jit_random scalar_loops stencils \
	reduction_order sort convolution small_weights bfloat16 state regions cuda_regions loop_gradients)
BIN := $(VENV)/bin
CPP := $(wildcard src/opsmith/native/*/*.h src/opsmith/native/*/*.cpp)
OTHER_CPP := src/opsmith/frameworks/jax/*.cpp tests/*.c tests/*.cpp tests/emulator/*.[ch] tests/systems/*.c examples/*/*.c
NATIVE := pyproject.toml CMakeLists.txt $(CPP)

# The tests start hundreds of Pythons. Without cached bytecode, each would compile PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-newest test-all test-versions test-windows test-cross wheel docs lint bench sweep refusals onnx quantecon sanitize accuracy gpu-check clean

demo: $(VENV)/core
	$(BIN)/python examples/demo.py

test: $(VENV)/test
	$(BIN)/python -m pytest -n auto --dist worksteal -q

test-newest: $(VENV)/core
	scripts/newest.sh $(VENV) $(NEW_PYTHON) $(ON_NEW_PYTHON)

test-all: $(VENV)/test $(VENV)/triton-$(NEW_TRITON)
	EVERY=1 $(BIN)/python -m pytest -n auto -q
	PYTHONPATH=$(VENV)/triton-$(NEW_TRITON) $(BIN)/python -m pytest -n auto -q \
		tests/backends/test_cuda.py tests/backends/test_cuda_code.py -k "triton or matmul or split or attention"

test-versions: wheel
	scripts/versions.sh

test-windows: $(VENV)/test
	scripts/windows.sh $(VENV)

test-cross: $(VENV)/test
	scripts/cross.sh $(VENV)

wheel:
	PYTHON=$(PYTHON) scripts/wheel.sh

docs: $(VENV)/core
	$(BIN)/python scripts/reference.py

lint: $(VENV)/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP) $(wildcard $(OTHER_CPP))
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/bench
	$(BIN)/python benchmarks/run.py --extra --chart docs/speed.svg
	$(BIN)/python benchmarks/run.py --avx2 --rounds 3
	$(BIN)/python benchmarks/operators.py
	$(BIN)/python benchmarks/operators.py --avx2
	$(BIN)/python benchmarks/programs.py
	$(BIN)/python benchmarks/loops.py
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/small_calls.py
	$(BIN)/python benchmarks/with_torch.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/built.py
	$(BIN)/python benchmarks/model.py
	$(BIN)/python benchmarks/onnx_files.py
	$(BIN)/python benchmarks/microcontroller.py
	$(BIN)/pip install -q --no-deps openvino nncf  # their telemetry package stays out
	$(BIN)/python benchmarks/models.py --chart docs/models.svg
	$(BIN)/python benchmarks/perplexity.py
	$(BIN)/python benchmarks/experts.py
	$(if $(LLAMA_CPP),$(BIN)/python benchmarks/language.py $(LLAMA_CPP))

sweep: $(VENV)/test
	SWEEP=$(SWEEP) CXX=g++ $(BIN)/python -m pytest -n auto -q $(RANDOM) \
		tests/library/test_aten.py tests/schema/test_fuzz.py tests/frontend/test_differential.py tests/frameworks/test_opinfo.py \
		tests/library/test_core_aten.py tests/build/test_bare_names.py tests/build/test_image_models.py \
		tests/build/test_models.py tests/build/test_precision.py tests/capture/test_closed_world.py tests/frontend/test_special_points.py \
		tests/frameworks/test_decompositions.py tests/frameworks/test_sharded.py tests/library/test_borrowed.py tests/numba_code
	SWEEP=$(SWEEP) CXX=clang++ $(BIN)/python -m pytest -n auto -q $(RANDOM)

refusals: $(VENV)/test
	$(BIN)/python tests/refusals.py --most 2

onnx: $(VENV)/test
	$(BIN)/python tests/onnx_suite.py --runtime
	$(BIN)/python tests/onnx_suite.py --built

quantecon: $(VENV)/test
	$(BIN)/pip install -q --no-deps --upgrade --target $(VENV)/quantecon quantecon==0.11.4
	$(BIN)/pip install -q requests sympy
	cd $(VENV)/quantecon && $(abspath $(BIN)/python scripts/quantecon_suite.py) quantecon

sanitize: $(VENV)/test
	PYTHON=$(BIN)/python scripts/sanitize.sh

accuracy: $(VENV)/test
	$(BIN)/python scripts/accuracy.py

gpu-check:
	PYTHON=$(PYTHON) scripts/gpu_check.sh

clean:
	rm -rf $(VENV)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/core: $(NATIVE) | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/triton-%: | $(BIN)/python
	$(BIN)/pip install -q --no-deps --target $@ 'triton==$*.*'

$(VENV)/test $(VENV)/bench: $(NATIVE) | $(BIN)/python
	$(BIN)/pip install -q --no-compile -e '.[$(@F)]'
	touch $@ $(VENV)/core
