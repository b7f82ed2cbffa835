# brian2cuda pins its own Brian2, so its tests have their own environment, on top of the main one.
CUDA_VENV ?= .venv-cuda
GPU_VENV ?= .venv-gpu
GPU_PYTHON ?= $(GPU_VENV)/bin/python

# A whole CUDA toolkit from NVIDIA's wheels, which need neither a GPU nor a driver.
CUDA_TOOLS := 'cuda-toolkit[cccl,crt,cudart,curand,nvcc,nvvm,profiler]==13.5.1'
TOOLKIT := $(abspath $(CUDA_VENV))/toolkit/nvidia/cu13
# For torch's CPU build. Its CUDA build brings these, in the release that it needs.
NVRTC := 'cuda-toolkit[nvrtc]==13.*' 'cuda-bindings==13.*'
KERNEL_TESTS := tests/backends/cuda/test_cuda_kernels.py
STANDALONE_TESTS := tests/backends/cuda/test_standalone.py

.PHONY: test-cuda test-gpu measure-gpu

site_packages = $$($(1)/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

# A plain path would skip the main one's own .pth files, through which Brian2 gets distutils.
# The toolkit is off the path, where it cannot clash with the libraries that torch pins.
$(CUDA_VENV)/installed: $(VENV)/installed cuda.mk
	$(BIN)/python -m venv --without-pip $(CUDA_VENV)
	echo "import site; site.addsitedir('$(call site_packages,$(VENV))')" \
		> "$(call site_packages,$(CUDA_VENV))/main.pth"
	$(CUDA_VENV)/bin/python -m pip install --quiet --editable '.[cuda]'
	$(PIP) --no-warn-conflicts --upgrade --target $(CUDA_VENV)/toolkit $(CUDA_TOOLS)
	cd '$(TOOLKIT)' && ln -sfn lib lib64 && ln -sf libcurand.so.10 lib/libcurand.so
	touch $@

test-cuda: $(CUDA_VENV)/installed
	$(PIP) $(NVRTC)
	CUDA_PATH='$(TOOLKIT)' $(CUDA_VENV)/bin/python -m pytest $(ON_ALL_CORES) $(STANDALONE_TESTS) \
		tests/backends/cuda/test_cuda_builds.py tests/backends/cuda/test_host_threads.py
	OMP_NUM_THREADS=1 LD_PRELOAD="$$(g++ -print-file-name=libtsan.so)" \
		TSAN_OPTIONS='halt_on_error=1 ignore_noninstrumented_modules=1' \
		$(BIN)/python -m pytest $(ON_ALL_CORES) --capture=sys --sanitized $(KERNEL_TESTS)

# Here torch comes as its CUDA build.
$(GPU_VENV)/installed: setup.cfg cuda.mk
	$(PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/pip install --quiet --editable '.[dev,cuda]' 'jax[cuda13]' optax
	touch $@

# To use an environment that has all this already: make test-gpu GPU_PYTHON=python
GPU_READY := $(if $(filter $(GPU_VENV)/%,$(GPU_PYTHON)),$(GPU_VENV)/installed)
GPU_TESTS := OMP_NUM_THREADS=1 $(GPU_PYTHON) -m pytest --numprocesses 8 -rfEs --gpu \
	$(KERNEL_TESTS) $(STANDALONE_TESTS) tests/backends/cuda/test_gpu.py

test-gpu: $(GPU_READY)
	$(GPU_TESTS)

# Unattended: each part has a limit in seconds, and runs whatever became of the one before.
GPU_LOGS ?= runs/gpu
GPU_LIMITS ?= 330 50 200
limited = timeout --kill-after=5 $(word $(1),$(GPU_LIMITS)) env $(3) > $(GPU_LOGS)/$(2).log 2>&1; \
	echo "$(2) ended with status $$?"; tail -n 15 $(GPU_LOGS)/$(2).log

measure-gpu: $(GPU_READY)
	mkdir -p $(GPU_LOGS)
	$(call limited,1,tests,$(GPU_TESTS))
	$(call limited,2,profile,$(GPU_PYTHON) benchmarks/gpu.py --profile --only W1 W2)
	$(call limited,3,times,$(GPU_PYTHON) benchmarks/gpu.py $(BENCH))
