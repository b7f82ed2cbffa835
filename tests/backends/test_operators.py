"""Every function's C form and derivative against its torch form, for each kind of build."""

import platform
import shutil

import brian2 as b2
import pytest
import torch
from brian2 import ms

import brainlearn as bl
from brainlearn.model.divergence import FiniteCheck

SMOOTH = [
    *(f"{name}(x)" for name in ["exp", "expm1", "exprel", "sin", "cos", "tan", "tanh", "arctan"]),
    *(f"{name}(x/100)" for name in ["sinh", "cosh", "arcsin", "arccos"]),
    *(f"{name}(abs(x))" for name in ["log", "log10", "log1p", "sqrt"]),
    *["1/exprel(x)", "abs(x)**y", "x/y", "x % y", "clip(x, -y, 3*y)", "-x*y"],
]
STEPWISE = [
    *(f"{name}(x)" for name in ["floor", "ceil", "sign", "log"]),
    *["x // y", "int(clip(x, -99, 99)*int(x == x))", "(i - 9) // 4", "(i - 9) % (i % 3 - 3)"],
    *["int(x < y or not x >= 5 and i != 3)", "rand()", "randn()", "poisson(30*y**4)"],
]
SPECIAL = [0, 1e-30, -1e-7, 88, 95, -95, 705, -740, 1e4, torch.inf, -torch.inf]

X86 = platform.machine() == "x86_64"
BUILDS = [
    pytest.param("g++", "", id="gcc"),
    pytest.param(
        "g++", "-march=haswell", id="avx2", marks=pytest.mark.skipif(not X86, reason="x86")
    ),
    pytest.param(
        "g++", "-march=x86-64", id="sse2", marks=pytest.mark.skipif(not X86, reason="x86")
    ),
    pytest.param("clang++", "", id="clang"),
]


def outputs(expressions, x, y, backend):
    """Each expression's value, and a function for the gradients of one."""
    names = [f"out_{number}" for number in range(len(expressions))]
    cells = b2.NeuronGroup(x.shape[1], "\n".join(f"{name} : 1" for name in ["x", "y", *names]))
    cells.run_regularly("\n".join(map("{} = {}".format, names, expressions)))
    model = bl.mirror(b2.Network(cells), [cells.x, cells.y], None, {}, x.dtype, backend)
    out = model(x, y, duration=0.1 * ms, seed=5)
    return [getattr(out[cells], name) for name in names]


def arguments(dtype, trials, size):
    x = torch.randn(trials, size, dtype=dtype) * 10 ** torch.empty(trials, size).uniform_(-5, 1.3)
    return x, torch.empty(trials, size, dtype=dtype).uniform_(0.5, 2)


def assert_kernel_agrees(dtype, trials, size):
    ulp = torch.finfo(dtype).eps
    x, y = (each.requires_grad_() for each in arguments(dtype, trials, size))
    both = [outputs(SMOOTH, x, y, backend) for backend in ("cpp", "torch")]
    for text, *values in zip(SMOOTH, *both, strict=True):
        near_a_root = ulp * (text[:3] in ("sin", "cos"))
        torch.testing.assert_close(*values, rtol=8 * ulp, atol=near_a_root, msg=text)
        slopes = [
            torch.autograd.grad(value.sum(), (x, y), retain_graph=True, materialize_grads=True)
            for value in values
        ]
        torch.testing.assert_close(*slopes, rtol=300 * ulp, atol=100 * ulp, msg=f"slope of {text}")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("compiler", "flags"), BUILDS)
def test_vectors_agree_with_torch(dtype, compiler, flags, monkeypatch):
    if shutil.which(compiler) is None:
        pytest.skip(f"{compiler} is not installed")
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("CXXFLAGS", flags)
    assert_kernel_agrees(dtype, 20, 37)

    monkeypatch.setattr(FiniteCheck, "__call__", lambda *args: None)  # these are meant to overflow
    x, y = arguments(dtype, 20, 37)
    x[0, : len(SPECIAL)] = torch.tensor(SPECIAL, dtype=dtype)
    edgy = [*STEPWISE, "exp(x)", "expm1(x)", "tanh(x)", "sin(x)", "exp(log(x))"]
    both = [outputs(edgy, x, y, backend) for backend in ("cpp", "torch")]
    for text, *values in zip(edgy, *both, strict=True):
        tolerance = 100 * torch.finfo(dtype).eps
        torch.testing.assert_close(
            *values, rtol=tolerance, atol=tolerance, equal_nan=True, msg=text
        )


def test_scalars_agree_with_torch():
    assert_kernel_agrees(torch.float64, 200, 1)
