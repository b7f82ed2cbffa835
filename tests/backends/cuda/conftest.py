import pytest

from brainlearn.backends import choose
from brainlearn.backends.cuda import target as cuda

# These need NVIDIA's tools, so `make test-cuda` and `make test-gpu` name them one by one.
collect_ignore = [
    "test_cuda_kernels.py",
    "test_cuda_builds.py",
    "test_gpu.py",
    "test_standalone.py",
    "test_host_threads.py",
]


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run kernels on a GPU, not on host threads")
    parser.addoption("--sanitized", action="store_true", help="fail without ThreadSanitizer")


@pytest.fixture
def device(request, monkeypatch):
    """Where a model with backend="cuda" goes."""
    if request.config.getoption("gpu"):
        return "cuda"
    from host_threads import UNDER_THREAD_SANITIZER, HostThreads

    assert UNDER_THREAD_SANITIZER or not request.config.getoption("sanitized")
    stand_in = HostThreads()
    monkeypatch.setattr(cuda, "_gpu", lambda device: stand_in)
    monkeypatch.setitem(choose._DEVICES, "cuda", "cpu")
    return "cpu"
