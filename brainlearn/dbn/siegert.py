"""The Siegert formula: the firing rate of a leaky integrate-and-fire neuron under noisy input."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from brian2 import second
from brian2.units.fundamentalunits import Quantity, fail_for_dimension_mismatch
from scipy.special import erfcx, zeta
from torch import Tensor

from brainlearn.backends import Pointwise
from brainlearn.ir import Array, DType, Expr, Name, Role, apply, formula

# The integral is tabulated against log(POLE - y). That puts the nodes closest where the integrand
# is steepest, and makes the far tail a straight line. Past SILENT the rate is under 1e-290/tau.
POLE, SILENT = 27.0, 26.0
NODES_PER_UNIT, NODES = 2**12, 2**16
_TABLE = Array(Name("", "cubics"), 4 * NODES, DType.REAL, Role.SHARED)


def siegert_rate(
    mean: Tensor,
    variance: Tensor,
    *,
    tau: Quantity,
    threshold: Any,
    reset: Any = 0.0,
    refractory: Quantity = 0.0,
    tau_syn: Quantity = 0.0,
) -> Tensor:
    """The stationary rate of a leaky integrate-and-fire neuron, in Hz.

    It is differentiable in every argument, and finite for any finite input. The arguments
    broadcast. Each is a tensor or number in SI units, or a Brian2 quantity.

    Parameters
    ----------
    mean, variance
        Of the membrane potential, were there no threshold. Poisson inputs of rates ``r`` and
        weights ``w`` give ``rest + tau*sum(w*r)`` and ``tau/2*sum(w**2*r)``.
    tau
        The membrane time constant.
    threshold, reset
        Potentials, in the units of ``mean``.
    refractory
        The refractory period.
    tau_syn
        The synaptic time constant. It raises threshold and reset by
        ``|zeta(1/2)|*sqrt(variance*tau_syn/tau)``, which holds while it is well under ``tau``.

    Returns
    -------
    Tensor
        In the dtype of ``mean`` and ``variance``.
    """
    for name, time in {"tau": tau, "refractory": refractory, "tau_syn": tau_syn}.items():
        if isinstance(time, Quantity):
            fail_for_dimension_mismatch(time, second, f"{name} needs units of time")
    mean, variance = _as_tensor(mean), _as_tensor(variance)
    dtype = torch.result_type(mean, variance)
    tau, threshold, reset, refractory, tau_syn = (
        _as_tensor(value).to(mean.device, torch.float64)
        for value in (tau, threshold, reset, refractory, tau_syn)
    )
    if not ((tau > 0).all() and (refractory >= 0).all() and (tau_syn >= 0).all()):
        raise ValueError("tau must be positive, and refractory and tau_syn not negative")
    if not (threshold > reset).all():
        raise ValueError("the threshold must lie above the reset")
    if variance.numel() and variance.min() < 0:
        raise ValueError("a variance cannot be negative")

    # The two ends of the integral can agree to many digits, so the work is done in float64.
    rate = _pointwise()(
        mean=mean,
        variance=variance,
        threshold=threshold,
        gap=threshold - reset,
        tau=tau,
        refractory=refractory,
        tau_syn=tau_syn,
    )
    return rate.to(dtype if dtype.is_floating_point else torch.get_default_dtype())


def _rate(names: dict[str, Expr]) -> Expr:
    known: dict[str, Expr | float] = {**names, "silent": SILENT, "inf": math.inf}
    # The 1e-12 keeps a noiseless tie silent. Noise under the floor changes no rate.
    known["distance"] = formula("threshold + 1e-12*gap - mean", known)
    known["floor"] = formula("1e-30*gap*gap + 1e-9*distance*distance", known)
    known["per_volt"] = formula("1/sqrt(clip(2*variance, floor, inf))", known)
    known["shift"] = formula("sqrt(clip(tau_syn/(2*tau), 1e-300, inf))", known) * -float(zeta(0.5))
    known["upper"] = upper = formula("clip(distance*per_volt + shift, -inf, silent)", known)
    known["passage"] = _integral_to(upper) - _integral_to(formula("upper - gap*per_volt", known))
    known["interval"] = formula("refractory + tau*clip(passage, 1e-30, inf)", known)
    return formula("where(upper >= silent, 0, 1/interval)", known)


@cache
def integral_table() -> np.ndarray:
    """``sqrt(pi)`` times the integral of ``erfcx(-y)``, as a cubic for each gap between nodes.

    Column ``k`` starts at ``log(POLE - y) = k/NODES_PER_UNIT``, and has the highest power first.
    """

    def slope(position: np.ndarray) -> np.ndarray:
        span = np.exp(position / NODES_PER_UNIT)
        return -math.sqrt(math.pi) * erfcx(span - POLE) * span / NODES_PER_UNIT

    nodes = np.arange(NODES)
    points, weights = np.polynomial.legendre.leggauss(3)
    change = slope(nodes[:, None] + (points + 1) / 2) @ weights / 2
    first, last = slope(nodes), slope(nodes + 1)
    value = -np.cumsum(change[::-1])[::-1]  # from the small end, which would otherwise drown
    table = np.stack([first + last - 2 * change, 3 * change - 2 * first - last, first, value])
    table[:3, -1] = 0, 0, -1 / NODES_PER_UNIT
    return table


@cache
def _pointwise() -> Pointwise:
    with torch.inference_mode(False):
        return Pointwise(_rate, {_TABLE: torch.from_numpy(integral_table().T.flatten())})


def _integral_to(end: Expr) -> Expr:
    position = apply("log", -end + POLE) * NODES_PER_UNIT
    node = apply("clip", apply("int", position), 0, NODES - 1)
    value = _TABLE.at(node * 4)
    for power in range(1, 4):
        value = _TABLE.at(node * 4 + power) + value * (position - node)
    return value


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(np.asarray(value, dtype=float))
