import gc
import os
import signal

import brian2
import pytest
import torch

from brainlearn.lowering import pipeline


def pytest_configure(config):
    # Tests run side by side, one to a core, and leave the user's own build cache alone.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    pipeline.VERIFY_EACH_PASS = True
    os.environ.setdefault("BRAINLEARN_CACHE", str(config.rootpath / ".pytest_cache" / "kernels"))


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its objects as leaks


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Each of Brian2's runs collects garbage, and need not look through torch and SymPy for it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def literal_brian():
    """Make Brian2 evaluate its abstract code as written, from a known state."""
    brian2.start_scope()
    brian2.prefs.codegen.target = "numpy"
    brian2.prefs.codegen.loop_invariant_optimisations = False
    brian2.defaultclock.dt = 0.1 * brian2.ms
    brian2.seed(1)
    torch.manual_seed(1)


@pytest.fixture
def ctrl_c():
    """Make SIGINT raise KeyboardInterrupt, which it does not in a background job."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(params=["torch", "cpp"])
def backend(request):
    return request.param
