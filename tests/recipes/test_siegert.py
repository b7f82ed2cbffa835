import itertools
import math

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import Hz, ms, mV, second
from scipy.integrate import quad
from scipy.special import erfcx

import brainlearn as bl

CELL = {"tau": 0.02, "threshold": 1.0, "reset": -0.25, "refractory": 0.002}


def by_quadrature(mean, variance, tau, threshold, reset, refractory, tau_syn=0.0):
    sigma = math.sqrt(variance)
    shift = 1.4603545088 * sigma * math.sqrt(tau_syn / tau)
    low, high = ((end + shift - mean) / (sigma * math.sqrt(2)) for end in (reset, threshold))
    if high > 26:
        return 0.0
    breaks = [point for point in (-1e3, -100, -10, 0) if low < point < high]
    area, _ = quad(lambda y: erfcx(-y), low, high, points=breaks or None, epsabs=0, limit=200)
    return 1 / (refractory + tau * math.sqrt(math.pi) * area)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "changes", [{}, {"tau": 5.0, "refractory": 0.0}, {"tau_syn": 1e-3}], ids=str
)
def test_matches_quadrature(changes, dtype):
    sizes = np.geomspace(1e-3, 1e5, 17)
    grid = itertools.product([*(1 + sizes), *(1 - sizes), 0, 1], np.geomspace(1e-8, 1e10, 19))
    means, variances = torch.tensor(list(grid), dtype=dtype).T
    cell = CELL | changes
    expected = [by_quadrature(*map(float, x), **cell) for x in zip(means, variances, strict=True)]
    rates = bl.siegert_rate(means, variances, **cell)
    assert rates.dtype is dtype
    np.testing.assert_allclose(rates, expected, rtol=1e-4, atol=torch.finfo(dtype).tiny)


def test_the_kernel_for_large_inputs_gives_the_interpreters_rates(monkeypatch):
    sizes = torch.tensor([0, 1e-30, *np.geomspace(1e-6, 1e6, 77), 1e30])
    means, cell = torch.cat([1 + sizes, 1 - sizes])[:, None], CELL | {"tau": torch.rand(80) + 0.01}
    expected = bl.siegert_rate(means, sizes.clone().requires_grad_(), **cell).detach()
    monkeypatch.setattr("brainlearn.backends.pointwise.Evaluator", None)
    np.testing.assert_allclose(bl.siegert_rate(means, sizes, **cell), expected, rtol=1e-5)


def test_without_noise_it_is_the_deterministic_rate():
    means = torch.tensor([-5, 0, 0.999, 1, 1.001, 2, 1e3], dtype=torch.float64)
    expected = 1 / (0.002 + 0.02 * ((means + 0.25) / (means - 1)).log())
    rates = bl.siegert_rate(means, torch.zeros(7), **CELL)
    np.testing.assert_allclose(rates, torch.where(means > 1, expected, 0), rtol=1e-6)


@pytest.mark.parametrize("refractory", [0.0, 0.002])
def test_values_and_gradients_are_finite_everywhere(refractory):
    sizes = [0, 1e-30, 1e-8, 1, 30, 1e8, 1e30]
    grid = torch.tensor(list(itertools.product([*sizes, *(-size for size in sizes)], sizes)))
    grid.requires_grad_()
    rates = bl.siegert_rate(*grid.T, **CELL | {"refractory": refractory, "tau_syn": 1e-3})
    rates.sum().backward()
    assert rates.isfinite().all() and (rates >= 0).all() and grid.grad.isfinite().all()


def test_gradients_match_finite_differences():
    def rate(mean, variance, *constants):
        return bl.siegert_rate(mean, variance, **dict(zip([*CELL, "tau_syn"], constants)))  # noqa: B905

    values = [-1, 0.5, 1, 3, 50], [2, 0.1, 0.01, 1, 400], *CELL.values(), 1e-3
    arguments = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in values]
    assert torch.autograd.gradcheck(rate, arguments, eps=1e-7, rtol=1e-4, atol=1e-4)


def test_takes_quantities_and_refuses_nonsense():
    given = {"tau": 20 * ms, "threshold": 1 * mV, "reset": -0.25 * mV, "refractory": 2 * ms}
    rate = bl.siegert_rate(0.9 * mV, 0.1 * mV**2, **given)
    assert float(rate) == pytest.approx(by_quadrature(0.9, 0.1, **CELL), rel=1e-6)
    with pytest.raises(b2.DimensionMismatchError, match="tau needs units of time"):
        bl.siegert_rate(0.0, 1.0, **given | {"tau": 1 * mV})
    with pytest.raises(ValueError, match="above the reset"):
        bl.siegert_rate(0.0, 1.0, **given | {"reset": 2 * mV})
    with pytest.raises(ValueError, match="negative"):
        bl.siegert_rate(0.0, -1.0, **given)


@pytest.mark.parametrize("tau_syn", [0 * ms, 1 * ms])
def test_matches_rates_measured_in_brian(tau_syn):
    """Small jumps, which the formula assumes. Brian2's time step alone costs a few per cent."""
    weight, excitation, inhibition = (
        0.02,
        np.array([5000, 4500, 6000]),
        np.array([1000, 2000, 4000]),
    )
    model = "dv/dt = -v/tau : 1 (unless refractory)"
    if tau_syn:
        model = "dv/dt = -v/tau + x/tau_syn : 1 (unless refractory)\ndx/dt = -x/tau_syn : 1"
    cells = b2.NeuronGroup(
        300,
        f"{model}\nexcitation : Hz\ninhibition : Hz",
        threshold="v > 1",
        reset="v = 0",
        refractory=2 * ms,
        method="exact",
        namespace={"tau": 20 * ms, "tau_syn": tau_syn},
    )
    cells.excitation, cells.inhibition = excitation.repeat(100) * Hz, inhibition.repeat(100) * Hz
    arrivals = "(poisson(excitation*dt) - poisson(inhibition*dt))"
    cells.run_regularly(f"{'x' if tau_syn else 'v'} += {weight}*{arrivals}", when="after_groups")
    spikes = b2.SpikeMonitor(cells)
    b2.Network(cells, spikes).run(0.8 * second)
    measured = np.bincount(spikes.i[spikes.t >= 0.2 * second] // 100) / 100 / 0.6

    def expected(tau_syn):
        mean = 0.02 * weight * (excitation - inhibition)
        variance = 0.01 * weight**2 * (excitation + inhibition)
        return bl.siegert_rate(mean, variance, **CELL | {"reset": 0.0, "tau_syn": tau_syn})

    np.testing.assert_allclose(measured, expected(tau_syn), rtol=0.1)
    assert not np.allclose(measured, expected(1 * ms - tau_syn), rtol=0.1)
