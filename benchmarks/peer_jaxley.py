"""The cells of cables.py in Jaxley, with the options that suit two cores best.

Each core takes half the trials, and every step is a checkpoint.
"""

import ctypes
import os
from functools import cache

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import jax
import jax.numpy as jnp
import jaxley
import numpy as np
import optax
from jaxley.channels import HH, hh


def _without_its_pole(x, y):
    """Jaxley's own form of this rate gives NaN in float32 when a voltage meets the pole."""
    x = jnp.where(abs(x) < 1e-3, 1e-3, x)
    return x / (jnp.exp(x / y) - 1)


def _cell(branches):
    parents, lengths, diameters, counts = map(np.array, zip(*branches, strict=True))
    of_size = cache(lambda count: jaxley.Branch(jaxley.Compartment(), count))
    cell = jaxley.Cell([of_size(int(count)) for count in counts], parents.tolist())
    cell.insert(HH())
    cell.set("length", (lengths / counts).repeat(counts))
    cell.set("radius", (diameters / 2).repeat(counts))
    cell.set("axial_resistivity", 100.0)
    cell.set("v", -65.0)
    cell.init_states()
    cell.branch(0).comp(0).record("v", verbose=False)
    for name in "HH_gNa", "HH_gK":
        cell.branch("all").comp("all").make_trainable(name, verbose=False)
    return cell


def training_step(c, dt):
    for option, value in (-1, -1), (-4, 0), (-8, 1):  # glibc keeps what XLA frees
        ctypes.CDLL(None).mallopt(option, value)
    hh._vtrap, cell, adam = _without_its_pole, _cell(c.cell), optax.adam(1e-8)
    soma, mesh = cell.branch(0).comp(0), jax.sharding.Mesh(np.array(jax.devices()), "trials")

    def sweep(values, current):
        options = {"data_stimuli": soma.data_stimulate(current, None), "delta_t": dt}
        options |= {"checkpoint_lengths": [len(current), 1], "voltage_solver": "jaxley.dhs.cpu"}
        return jaxley.integrate(cell, values, **options)[0, 1:]

    halves = {"in_specs": (jax.P(), jax.P("trials")), "out_specs": jax.P("trials")}
    sweeps = jax.shard_map(jax.vmap(sweep, (None, 0)), mesh=mesh, check_vma=False, **halves)

    @jax.jit
    def update(values, moments, currents):
        error = jax.value_and_grad(lambda each: ((sweeps(each, currents) - c.wanted) ** 2).mean())
        loss, slopes = error(values)
        changes, moments = adam.update(slopes, moments)
        return loss, optax.apply_updates(values, changes), moments

    values, currents = cell.get_parameters(), jnp.asarray(c.currents, jnp.float32)
    state = jax.device_put([values, adam.init(values)], jax.NamedSharding(mesh, jax.P()))

    def step():
        loss, *state[:] = jax.block_until_ready(update(*state, currents))
        return float(loss)

    return step
