"""The compiler and the build cache, when they work and when they do not."""

import ctypes
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import brian2 as b2
import psutil
import pytest
from brian2 import ms
from networks import lif

import brainlearn as bl
from brainlearn.backends.cpu import build

SOURCE = 'extern "C" int answer() { return 6 * 7; }'


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BRAINLEARN_CACHE", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


def test_builds_at_the_same_time_share_one_entry_that_is_then_reused(cache, monkeypatch):
    with ThreadPoolExecutor() as pool:
        assert [each.answer() for each in pool.map(build.library, [SOURCE] * 3)] == [42] * 3
    assert len([*cache.iterdir()]) == 1
    monkeypatch.setattr(subprocess, "run", None)
    assert build.library(SOURCE).answer() == 42


def test_a_damaged_entry_is_built_again(cache):
    build.library(SOURCE)
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:3000])
    assert build.library(SOURCE).answer() == 42
    assert ctypes.CDLL(str(entry)).answer() == 42


def test_a_cache_that_cannot_be_written_costs_only_time(cache):
    cache.write_text("a file where the folder should be")
    assert build.library(SOURCE).answer() == 42


def test_with_no_compiler_the_interpreter_runs_and_says_so_once(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    net = b2.Network(lif(2))
    with pytest.warns(RuntimeWarning, match="apt install g") as caught:
        assert [bl.mirror(net).backend for _ in range(2)] == ["torch", "torch"]
    assert [each.category for each in caught].count(RuntimeWarning) == 1
    with pytest.raises(build.CompilerError, match="no-such-compiler"):
        bl.mirror(net, backend="cpp")(duration=1 * ms)


def test_a_failing_compiler_is_named_with_its_message(cache, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-lno_such_library")
    with pytest.raises(build.CompilerError, match=r"(?s)'.*\+\+' failed.*no_such_library"):
        bl.mirror(b2.Network(lif(2)))(duration=1 * ms)


@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer runtime")
def test_kernels_pass_address_and_undefined_behaviour_sanitizers(cache):
    sanitizer = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    loaded = (each.path for each in psutil.Process().memory_maps())
    standard_library = next(path for path in loaded if "libstdc++" in path)  # conda has its own
    environment = {
        "CXX": "g++",
        # Plain vectors, since the sanitizer cannot see into masked loads.
        "CXXFLAGS": "-O1 -mno-avx -fsanitize=address,undefined -fno-sanitize-recover=all",
        "LD_PRELOAD": f"{sanitizer} {standard_library}",
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    chosen = os.environ.get(
        "SANITIZED_TESTS", "are_the_interpreters and mixed_delays or every_form"
    )
    files = [
        str(Path(__file__).with_name(f"test_{name}.py")) for name in ("kernel_gradients", "kernels")
    ]
    command = [sys.executable, "-m", "pytest", "-qs", "-pno:cacheprovider", *files, "-k", chosen]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def test_a_packagers_flags_do_not_narrow_the_kernels(monkeypatch):
    def macros(flags):
        monkeypatch.setenv("CXXFLAGS", flags)
        return {
            line for line in build.toolchain(build.compiler_command()).split("\n") if "AVX" in line
        }

    assert macros("-march=nocona -mtune=haswell -fPIC") == macros("")


def test_a_compiler_that_is_too_old_gives_way_to_the_interpreter(monkeypatch):
    monkeypatch.setenv("CXX", "g++ -U__GNUC__ -D__GNUC__=4")
    with pytest.warns(RuntimeWarning, match="GCC 8"):
        assert bl.mirror(b2.Network(lif(2))).backend == "torch"


def test_no_file_stays_mapped(cache, tmp_path, monkeypatch):
    """NFS would keep it in its folder, and a noexec folder would not let it load."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert build.library(SOURCE + "// unmapped").answer() == 42
    cells = b2.NeuronGroup(3000, "v : 1")
    net = b2.Network(cells, trace := b2.StateMonitor(cells, "v", True))
    out = bl.simulate(net, simulator="numpy", duration=80 * ms)
    folders = {Path(each.path).parent for each in psutil.Process().memory_maps()}
    assert {each for each in folders if each.is_relative_to(tmp_path)} == {tmp_path}
    assert out[trace].v.shape == (1, 800, 3000) and [*tmp_path.iterdir()] == [cache]
