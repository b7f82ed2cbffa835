"""What is said when the driver, the cards or brian2cuda are not as they must be."""

from types import SimpleNamespace

import pytest

from brainlearn.backends import CompilerError
from brainlearn.backends.cuda import driver
from brainlearn.brian.simulate.cuda import tools, workarounds


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, [7.5, 9.0]), ("1", [9.0]), ("GPU-bb, 0", [9.0, 7.5]), ("0,5,1", [7.5]), ("-1", [])],
)
def test_cards_are_those_that_cuda_would_see(visible, expected, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 0, GPU-aa1, 7.5\necho 1, GPU-bb2, 9.0\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert tools.capabilities() == expected


@pytest.fixture
def bindings(monkeypatch):
    found = SimpleNamespace(nvrtcVersion=lambda: (0, 13, 0), cuDriverGetVersion=lambda: (0, 12040))
    monkeypatch.setattr(driver, "import_module", lambda name: found)
    monkeypatch.setattr(driver, "_bindings", driver._bindings.__wrapped__)
    return found


def test_a_compiler_newer_than_the_driver_is_what_auto_falls_back_from(bindings):
    with pytest.raises(CompilerError, match=r"CUDA 13.*only CUDA 12.*==12"):
        driver.Gpu("cuda")


def test_a_missing_driver_is_not_blamed_on_the_bindings(bindings):
    def missing():
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    bindings.cuDriverGetVersion = missing
    with pytest.raises(CompilerError, match=r"libcuda.*nvidia-smi") as caught:
        driver.Gpu("cuda")
    assert "pip install" not in str(caught.value)


def test_a_correction_that_finds_nothing_to_correct_fails():
    with pytest.raises(RuntimeError, match="cuda extra"):
        workarounds._patched_pathway("if (now() >= delay) deliver();", "clock")
    with pytest.raises(RuntimeError, match="cuda extra"):
        workarounds._stepping_its_ring("void _run_fire() {}", "fire", "advance();")
