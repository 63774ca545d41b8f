# docs/building.md describes each target.
PYTHON ?= python3
VENV ?= .venv
MOCK_VENV ?= .venv-mock
RELEASE_CUDA ?= build/cuda-12.8
REPORT ?= gpu-report
BIN := $(abspath $(VENV))/bin
RUN := PATH="$(BIN):$$PATH"
READY := $(VENV)/.installed $(VENV)/.built
MOCK_READY := $(MOCK_VENV)/.installed $(VENV)/.built
MOCK := $(MOCK_VENV)/bin/python tests/mock_gpu
RELEASE_NVCC := $(abspath $(RELEASE_CUDA))/bin/nvcc
NATIVE := $(shell find csrc -type f) CMakeLists.txt setup.py pyproject.toml
CXX_FILES := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
SANITIZED_TESTS := tests/csrc/test_kernels.py tests/csrc/test_kernel_edges.py tests/csrc/test_simulated_cuda.py \
	tests/csrc/test_fuzz.py tests/attention/test_clusters.py::test_clusters_hold_each_seen_cell_once_and_no_other

.PHONY: demo test sanitize fuzz plant-faults mutate test-transformers sweep lint machine-code bench \
	bench-warm-memory bench-huge-pages gallery wheel wheel-check test-release-ptx gpu-check gpu-rehearsal test-mock-gpu \
	test-flex-gpus test-quick test-oldest-torch test-newest-torch format

demo:
	@$(MAKE) -s -q $(VENV)/.built || $(MAKE) --no-print-directory $(VENV)/.built-for-demo
	$(BIN)/python -m pymask

# The workers share their cores, which threads that spin while they wait would waste.
test sanitize: export OMP_WAIT_POLICY ?= passive
test-%: export OMP_WAIT_POLICY ?= passive
test: $(READY)
	$(RUN) python -m pytest -q -n 2 $(ARGS)
	$(MAKE) --no-print-directory sanitize

sanitize: $(READY)
	$(RUN) tools/sanitized.sh python -m pytest -q -n 2 --capture=sys -m "not gpu" $(SANITIZED_TESTS)

test-quick: $(READY)
	$(RUN) python -m pytest -q -n 2 --quick $(ARGS)

test-mock-gpu: $(MOCK_READY)
	PYMASK_REQUIRE_CUDA=1 $(MOCK) python -m pytest -q -n 2 -rsfE -m "gpu and not slow_on_mock and not diffusers" $(ARGS)
	$(MOCK) --interpret python -m pytest -q -n 2 tests/attention/test_flex_interpreted.py

test-flex-gpus: $(MOCK_READY)
	for sm in 80 86 90 100; do \
		$(MOCK) --sm $$sm python -m pytest -q -n 2 -m gpu tests/outputs/test_mask_mod_gpu.py || exit; \
	done

# One build of pymask serves every torch.
test-oldest-torch test-newest-torch: test-%-torch: build/%-torch/.installed $(VENV)/.built
	PATH="$(abspath $(<D))/bin:$$PATH" PYTHONPATH=$(CURDIR) python -m pytest -q -n 2 -m "not toolchain" $(ARGS)
	$(if $(filter newest,$*),$(MAKE) --no-print-directory test-mock-gpu MOCK_VENV=$(<D) ARGS="-m gpu")

fuzz:
	PYMASK_TEST_EXAMPLES=$(or $(EXAMPLES),5000) $(MAKE) sanitize

plant-faults: $(READY)
	$(RUN) tools/sanitized.sh python tools/mutate_kernels.py --planted

mutate: $(READY)
	$(RUN) python tools/mutate_kernels.py $(ARGS)

test-transformers: $(READY)
	$(RUN) tools/test_transformers.sh

sweep: $(READY)
	$(RUN) HF_HUB_OFFLINE=1 python tools/sweep_architectures.py $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/.installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

machine-code: $(READY)
	$(BIN)/python tools/machine_code.py

bench: $(READY)
	$(RUN) python -m benchmarks $(ARGS)

bench-warm-memory bench-huge-pages: $(READY)
	$(RUN) python -m benchmarks warm_prefill $(ARGS)

gallery: $(READY)
	$(BIN)/python tools/gallery.py docs/gallery.png

wheel: $(VENV)/.installed $(RELEASE_NVCC)
	rm -rf dist build/wheel
	$(RUN) PYMASK_BUILD_CUDA=1 CUDACXX=$(RELEASE_NVCC) python -m build --outdir build/wheel
	$(RUN) auditwheel repair --wheel-dir dist build/wheel/*.whl
	cp build/wheel/*.tar.gz dist

wheel-check: wheel
	$(RUN) tools/check_wheel.sh dist/*.whl

test-release-ptx: $(READY) $(RELEASE_NVCC)
	$(RUN) CUDACXX=$(RELEASE_NVCC) python -m pytest -q -n 2 -k 'ptx or test_cuda_costs'

# Uses the Python that it finds, and no network.
gpu-check:
	$(PYTHON) tools/gpu_check.py $(REPORT) $(ARGS)

gpu-rehearsal: $(MOCK_VENV)/.installed
	$(MOCK_VENV)/bin/python tools/gpu_check.py $(REPORT) --rehearse --seconds 3600 $(ARGS)

$(RELEASE_NVCC):
	micromamba create -q -y -p $(abspath $(RELEASE_CUDA)) -c conda-forge cuda-nvcc-impl=12.8 cuda-cudart-static=12.8

$(MOCK_VENV)/.installed: requirements-mock.txt
	$(PYTHON) -m venv $(MOCK_VENV)
	$(MOCK_VENV)/bin/pip install -q -r requirements-mock.txt
	touch $@

build/oldest-torch/.installed: TORCH = torch==2.10.0
build/newest-torch/.installed: TORCH = --upgrade torch
build/%-torch/.installed: requirements-test.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(TORCH) wrapt -r requirements-test.txt
	touch $@

$(VENV)/.created: requirements-demo.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -r requirements-demo.txt
	touch $@

$(VENV)/.installed: $(VENV)/.created requirements-dev.txt requirements-test.txt
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@

$(VENV)/.built: $(VENV)/.created $(NATIVE)
	$(RUN) pip install -q --no-build-isolation --no-deps -e .
	touch $@

# Each GPU architecture takes most of a minute to compile, so this builds only for the GPUs present.
$(VENV)/.built-for-demo: GPUS = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -x '[0-9.]*' | sort -u)
$(VENV)/.built-for-demo: $(VENV)/.created $(NATIVE)
	rm -f $(VENV)/.built
	$(RUN) $(if $(GPUS),TORCH_CUDA_ARCH_LIST="$(GPUS)",PYMASK_BUILD_CUDA=0) pip install -q --no-build-isolation --no-deps -e .
	touch $@
