"""The shapes, constants and data of the four workloads, shared by every library.

Arrays are float32 and time-major (steps, batch, units), and weights are (pre, post). Times are in
ms and voltages in mV. All libraries start from the same numbers, so their first losses agree.
"""

import math
from types import SimpleNamespace

import numpy as np

SLOPE = 10.0  # the peers' surrogate derivative is 1/(1 + SLOPE*|x|)**2, and resets are detached
LEARNING_RATE = 1e-6  # small, so that the firing rates stay put while steps are timed

# fmt: off
TASKS = {
    # A conductance-based E-I network. The logits are mean readout voltages.
    "W1": SimpleNamespace(
        batch=64, steps=200, dt=0.5, n_in=784, n_exc=128, n_inh=32, n_out=10,
        mean_pixel=0.13, max_hz=25.0, e_leak=-65.0, e_exc=0.0, e_inh=-80.0, v_th=-50.0,
        v_scale=15.0, tau_exc=20.0, tau_inh=10.0, tau_ge=2.0, tau_gi=9.0,
        ref_exc=6, ref_inh=3, beta_out=math.exp(-0.5 / 10),
    ),
    # Recurrent current-based LIF neurons. The logits are peak readout voltages.
    "W2": SimpleNamespace(
        batch=64, steps=500, dt=2.0, n_in=700, n_hid=256, n_out=20, density=0.02,
        alpha=math.exp(-2 / 10), beta=math.exp(-2 / 20), beta_out=math.exp(-2 / 20),
    ),
    # Recurrent Hodgkin-Huxley neurons, with a squared error on a readout of their voltages.
    "W3": SimpleNamespace(
        batch=32, steps=2000, dt=0.01, n_in=1, n_hid=20, n_out=1,
        g_na=120.0, g_k=36.0, g_leak=0.3, e_na=50.0, e_k=-77.0, e_leak=-54.387,
        rest=(-65.0, 0.0529, 0.5961, 0.3177), v_scale=65.0, alpha=math.exp(-0.01 / 5),
    ),
    # Two wide feed-forward LIF layers. The logits are mean readout voltages.
    "W4": SimpleNamespace(
        batch=32, steps=200, dt=1.0, n_in=784, n_hid=1024, n_out=10, density=0.02,
        beta=math.exp(-1 / 20), beta_out=math.exp(-1 / 20),
    ),
}
# fmt: on

# Sizes that are no multiple of any vector width.
ODD_SIZES = {
    "W1": {"batch": 50, "n_exc": 150, "n_inh": 37},
    "W2": {"batch": 45, "n_hid": 301},
    "W3": {"batch": 27, "n_hid": 35},
    "W4": {"batch": 21, "n_hid": 777},
}


def task(key, **changes):
    return SimpleNamespace(**{**vars(TASKS[key]), "key": key, **changes})


def make_data(c):
    """The input ``x``, the targets ``y``, and the ``trained`` and ``fixed`` weights."""
    rng = np.random.default_rng(0)

    def normal(deviation, *shape):
        return rng.normal(0, deviation, shape).astype(np.float32)

    def uniform(high, *shape):
        return rng.uniform(0, high, shape).astype(np.float32)

    def spikes(probability):
        frames = (rng.random((c.batch, c.n_in)) < probability for _ in range(c.steps))
        return np.stack(list(frames)).astype(np.float32)

    data = SimpleNamespace(y=rng.integers(0, c.n_out, c.batch), fixed={})
    if c.key == "W1":
        lit = rng.random((c.batch, c.n_in)) < 2 * c.mean_pixel
        data.hz = lit * rng.random(lit.shape) * c.max_hz
        data.x = spikes(data.hz * c.dt / 1000)
        data.trained = {"in": uniform(0.3, c.n_in, c.n_exc), "out": normal(0.1, c.n_exc, c.n_out)}
        data.fixed = {"ei": uniform(0.12, c.n_exc, c.n_inh), "ie": uniform(0.12, c.n_inh, c.n_exc)}
        return data
    if c.key == "W3":
        hz, phase = rng.uniform(5, 40, (c.batch, 1)), rng.uniform(0, 2 * np.pi, (c.batch, 1))
        angle = 2 * np.pi * hz * np.arange(c.steps)[:, None, None] * c.dt / 1000 + phase
        data.x, data.y = np.sin(angle).astype(np.float32), np.cos(angle).astype(np.float32)
    else:
        data.x = spikes(c.density)
    into, within, out = {"W2": (0.028, 0.01, 0.02), "W3": (4, 0.5, 0.2), "W4": (0.075, 0.06, 0.01)}[
        c.key
    ]
    data.trained = {
        "in": normal(into, c.n_in, c.n_hid),
        "hidden": normal(within, c.n_hid, c.n_hid),
        "out": normal(out, c.n_hid, c.n_out),
    }
    return data
