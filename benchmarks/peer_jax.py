"""The workloads in JAX, tuned by hand, and in Spyx, which has neurons for W2 and W4 alone.

A step is one jitted function that scans over time, with its feed-forward products hoisted.
"""

import ctypes
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tasks import LEARNING_RATE, SLOPE

# XLA's CPU back end compiles a loop into one kernel if its body touches fewer bytes than this.
FUSE_LOOPS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000000"


@jax.custom_jvp
def spike(x):
    return (x > 0).astype(x.dtype)


@spike.defjvp
def _(primals, tangents):
    (x,), (dx,) = primals, tangents
    return spike(x), dx / (1 + SLOPE * jnp.abs(x)) ** 2


def project(x, w):
    """x @ w over all steps at once, for a dense array or for Events."""
    if isinstance(x, Events):
        steps, batch, _ = x.shape
        out = jax.ops.segment_sum(w[x.unit], x.row, steps * batch, indices_are_sorted=True)
        return out.reshape(steps, batch, -1)
    return (x.reshape(-1, x.shape[-1]) @ w).reshape(*x.shape[:-1], -1)


def cross_entropy(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def readout(c, scan, drive):
    return scan(lambda v, x: (c.beta_out * v + x,) * 2, jnp.zeros_like(drive[0]), drive)


def coba(c, v, wait, current, tau, ref):
    v = jnp.where(wait > 0, v, v + c.dt / tau * (c.e_leak - v + current))
    z = spike((v - c.v_th) / c.v_scale)
    return jnp.where(z > 0, c.e_leak, v), jnp.where(z > 0, ref, wait - 1), z


def w1(c, w, x, y, scan):
    def cell(state, drive):
        ve, wait_e, ge, gi, vi, wait_i, ge_i = state
        current = ge * (c.e_exc - ve) + gi * (c.e_inh - ve)
        ve, wait_e, ze = coba(c, ve, wait_e, current, c.tau_exc, c.ref_exc)
        vi, wait_i, zi = coba(c, vi, wait_i, ge_i * (c.e_exc - vi), c.tau_inh, c.ref_inh)
        ge = ge * (1 - c.dt / c.tau_ge) + drive
        gi = gi * (1 - c.dt / c.tau_gi) + zi @ w["ie"]
        ge_i = ge_i * (1 - c.dt / c.tau_ge) + ze @ w["ei"]
        return (ve, wait_e, ge, gi, vi, wait_i, ge_i), ze

    e, i = jnp.zeros((c.batch, c.n_exc)), jnp.zeros((c.batch, c.n_inh))
    z = scan(cell, (e + c.e_leak, e, e, e, i + c.e_leak, i, i), project(x, w["in"]))
    return cross_entropy(readout(c, scan, project(z, w["out"])).mean(0), y), [z]


def w2(c, w, x, y, scan):
    def layer(drives, w_rec):
        def cell(state, drive):
            v, i, z = state
            i = c.alpha * i + drive + z @ w_rec
            v = c.beta * v * (1 - jax.lax.stop_gradient(z)) + i
            z = spike(v - 1)
            return (v, i, z), z

        return scan(cell, (jnp.zeros((c.batch, c.n_hid)),) * 3, drives)

    # The gradient of the recurrent weights is one large product after the loop, not one per step.
    def forward(drives, w_rec):
        z, pullback = jax.vjp(lambda drives: layer(drives, w_rec), drives)
        return z, (z, pullback)

    def backward(saved, grad_z):
        z, pullback = saved
        (grad,) = pullback(grad_z)
        return grad, z[:-1].reshape(-1, c.n_hid).T @ grad[1:].reshape(-1, c.n_hid)

    hoisted = jax.custom_vjp(layer)
    hoisted.defvjp(forward, backward)
    z = hoisted(project(x, w["in"]), w["hidden"])
    return cross_entropy(readout(c, scan, project(z, w["out"])).max(0), y), [z]


def linoid(x):
    x = jnp.where(jnp.abs(x) < 1e-3, 1e-3, x)
    return x / (1 - jnp.exp(-x))


def hh(c, v, m, h, n, current):
    dv = (
        current
        + c.g_na * m**3 * h * (c.e_na - v)
        + c.g_k * n**4 * (c.e_k - v)
        + c.g_leak * (c.e_leak - v)
    )
    u = v + 65
    dm = linoid((v + 40) / 10) * (1 - m) - 4 * jnp.exp(u / -18) * m
    dh = 0.07 * jnp.exp(u / -20) * (1 - h) - jax.nn.sigmoid((v + 35) / 10) * h
    dn = 0.1 * linoid((v + 55) / 10) * (1 - n) - 0.125 * jnp.exp(u / -80) * n
    return v + c.dt * dv, m + c.dt * dm, h + c.dt * dh, n + c.dt * dn


def w3(c, w, x, y, scan):
    def cell(state, drive):
        v0, m, h, n, i = state
        v, m, h, n = hh(c, v0, m, h, n, drive + i)
        z = spike(v / c.v_scale) * (v0 <= 0)
        return (v, m, h, n, c.alpha * i + z @ w["hidden"]), v

    rest = tuple(jnp.full((c.batch, c.n_hid), s, jnp.float32) for s in (*c.rest, 0))
    v = scan(cell, rest, project(x, w["in"]))
    error = project(v / c.v_scale + 1, w["out"]) - y
    return jnp.mean(error**2), [(v[1:] > 0) & (v[:-1] <= 0)]


def w4(c, w, x, y, scan):
    def cell(v, drive):
        v = c.beta * v + drive
        z = spike(v - 1)
        return v * (1 - jax.lax.stop_gradient(z)), z

    rest = jnp.zeros((c.batch, c.n_hid))
    z1 = scan(cell, rest, project(x, w["in"]))
    z2 = scan(cell, rest, project(z1, w["hidden"]))
    return cross_entropy(readout(c, scan, project(z2, w["out"])).mean(0), y), [z1, z2]


MODELS = {"W1": w1, "W2": w2, "W3": w3, "W4": w4}


@jax.tree_util.register_pytree_node_class
class Events:
    """The nonzero entries of a binary (steps, batch, units) array."""

    def __init__(self, row, unit, shape):
        self.row, self.unit, self.shape = row, unit, shape

    def tree_flatten(self):
        return (self.row, self.unit), self.shape

    @classmethod
    def tree_unflatten(cls, shape, leaves):
        return cls(*leaves, shape)


def spyx_model(c, w, x, y, scan):
    import spyx
    from flax import nnx

    def through(layer, drive):
        return spyx.nn.run(layer, drive, layer.initial_state(drive.shape[1]))[0]

    common = {"activation": spyx.axn.superspike(SLOPE), "rngs": nnx.Rngs(0)}
    out = spyx.nn.LI((c.n_out,), c.beta_out, rngs=common["rngs"])
    if c.key == "W2":
        lif = spyx.nn.RCuBaLIF((c.n_hid,), c.alpha, c.beta, **common)
        lif.recurrent_w[...] = w["hidden"]
        z = through(lif, project(x, w["in"]))
        return cross_entropy(through(out, project(z, w["out"])).max(0), y), [z]
    lif = spyx.nn.LIF((c.n_hid,), c.beta, **common)
    z1 = through(lif, project(x, w["in"]))
    z2 = through(lif, project(z1, w["hidden"]))
    return cross_entropy(through(out, project(z2, w["out"])).mean(0), y), [z1, z2]


def keep_heap():
    """Make glibc reuse freed memory, so that large buffers are not faulted in at every step."""
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    for option, value in (trim_threshold, -1), (mmap_max, 0), (arena_max, 1):
        ctypes.CDLL(None).mallopt(option, value)


def training_step(c, data, form="sparse", spyx=False, on_cpu=True, unroll=1):
    """Uses the fastest options that were found for each workload on a CPU."""
    keep_heap()
    if c.key == "W3" and on_cpu:
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {FUSE_LOOPS}"
    x = data.x
    if c.key == "W1" and form == "sparse":
        x = Events(*np.nonzero(x.reshape(-1, c.n_in)), x.shape)
    x, y, w, fixed = jax.tree.map(jnp.array, (x, data.y, data.trained, data.fixed))
    model, adam = spyx_model if spyx else MODELS[c.key], optax.adam(LEARNING_RATE)
    state, remat = (w, adam.init(w)), on_cpu and c.key in ("W1", "W3")

    def scan(cell, carried, xs):
        cell = jax.checkpoint(cell, prevent_cse=False) if remat else cell
        return jax.lax.scan(cell, carried, xs, unroll=unroll)[1]

    def update(state, x, y):
        def loss_of(w):
            loss, spikes = model(c, {**w, **fixed}, x, y, scan)
            return loss, spikes[0].mean()

        w, moments = state
        result, gradients = jax.value_and_grad(loss_of, has_aux=True)(w)
        change, moments = adam.update(gradients, moments)
        return (optax.apply_updates(w, change), moments), result

    update = jax.jit(update, donate_argnums=0)

    def step():
        nonlocal state
        state, result = jax.block_until_ready(update(state, x, y))
        return tuple(map(float, result))

    return step
