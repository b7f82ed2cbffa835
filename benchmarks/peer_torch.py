"""The workloads as plain PyTorch time loops, with their feed-forward products hoisted."""

import torch
import torch.nn.functional as F
from tasks import LEARNING_RATE, SLOPE


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad / (1 + SLOPE * x.abs()) ** 2


spike = Spike.apply


class Scan:
    """Runs `cell(state, x) -> (state, y)` over time, optionally compiled `chunk` steps at once."""

    def __init__(self, chunk=0):
        self.chunk = chunk
        self.compiled = torch.compile(self.loop, dynamic=False, fullgraph=True) if chunk else None

    @staticmethod
    def loop(cell, state, xs):
        ys = []
        for x in xs.unbind(0):  # xs[t] would make the backward pass quadratic in time
            state, y = cell(state, x)
            ys.append(y)
        return state, torch.stack(ys)

    def __call__(self, cell, state, xs):
        if not self.chunk:
            return self.loop(cell, state, xs)[1]
        # Initial states that look like later ones spare a second compilation.
        state, ys = tuple(s.clone().requires_grad_(s.is_floating_point()) for s in state), []
        for block in xs.split(self.chunk):
            state, y = self.compiled(cell, state, block)
            ys.append(y)
        return torch.cat(ys)


def readout(c, scan, drive):
    def cell(state, x):
        v = c.beta_out * state[0] + x
        return (v,), v

    return scan(cell, (torch.zeros_like(drive[0]),), drive)


def coba(c, v, wait, current, tau, ref):
    v = torch.where(wait > 0, v, v + c.dt / tau * (c.e_leak - v + current))
    z = spike((v - c.v_th) / c.v_scale)
    fired = z > 0
    return torch.where(fired, c.e_leak, v), torch.where(fired, ref, wait - 1), z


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

    e, i = torch.zeros(c.batch, c.n_exc), torch.zeros(c.batch, c.n_inh)
    z = scan(cell, (e + c.e_leak, e.int(), e, e, i + c.e_leak, i.int(), i), x @ w["in"])
    return F.cross_entropy(readout(c, scan, z @ w["out"]).mean(0), y), [z]


def w2(c, w, x, y, scan):
    def cell(state, drive):
        v, i, z = state
        i = c.alpha * i + torch.addmm(drive, z, w["hidden"])
        v = c.beta * v * (1 - z.detach()) + i
        z = spike(v - 1)
        return (v, i, z), z

    z = scan(cell, (torch.zeros(c.batch, c.n_hid),) * 3, x @ w["in"])
    return F.cross_entropy(readout(c, scan, z @ w["out"]).amax(0), y), [z]


def linoid(x):
    x = torch.where(x.abs() < 1e-3, 1e-3, x)
    return x / (1 - torch.exp(-x))


def hh(c, v, m, h, n, current):
    n2 = n * n
    dv = (
        current
        + c.g_na * m * m * m * h * (c.e_na - v)
        + c.g_k * n2 * n2 * (c.e_k - v)
        + c.g_leak * (c.e_leak - v)
    )
    u = v + 65
    dm = linoid((v + 40) / 10) * (1 - m) - 4 * torch.exp(u / -18) * m
    dh = 0.07 * torch.exp(u / -20) * (1 - h) - torch.sigmoid((v + 35) / 10) * h
    dn = 0.1 * linoid((v + 55) / 10) * (1 - n) - 0.125 * torch.exp(u / -80) * n
    return v + c.dt * dv, m + c.dt * dm, h + c.dt * dh, n + c.dt * dn


def w3(c, w, x, y, scan):
    def cell(state, drive):
        v0, m, h, n, i = state
        v, m, h, n = hh(c, v0, m, h, n, drive + i)
        z = spike(v / c.v_scale) * (v0 <= 0)
        return (v, m, h, n, c.alpha * i + z @ w["hidden"]), v

    v = scan(cell, tuple(torch.full((c.batch, c.n_hid), s) for s in (*c.rest, 0.0)), x @ w["in"])
    return F.mse_loss((v / c.v_scale + 1) @ w["out"], y), [(v[1:] > 0) & (v[:-1] <= 0)]


def w4(c, w, x, y, scan):
    def cell(state, drive):
        v = c.beta * state[0] + drive
        z = spike(v - 1)
        return (v * (1 - z.detach()),), z

    rest = (torch.zeros(c.batch, c.n_hid),)
    z1 = scan(cell, rest, x @ w["in"])
    z2 = scan(cell, rest, z1 @ w["hidden"])
    return F.cross_entropy(readout(c, scan, z2 @ w["out"]).mean(0), y), [z1, z2]


MODELS = {"W1": w1, "W2": w2, "W3": w3, "W4": w4}


def training_step(c, data, compiled_steps=0, device="cpu"):
    """Eager, or with ``compiled_steps`` time steps in each graph of torch.compile."""
    torch.set_flush_denormal(True)
    x, y = (torch.from_numpy(array).to(device) for array in (data.x, data.y))
    w = {key: torch.tensor(a, device=device, requires_grad=True) for key, a in data.trained.items()}
    optimiser = torch.optim.Adam(w.values(), lr=LEARNING_RATE, fused=True)
    w |= {key: torch.from_numpy(array).to(device) for key, array in data.fixed.items()}
    scan = Scan(compiled_steps)

    def step():
        optimiser.zero_grad()
        with torch.device(device):
            loss, spikes = MODELS[c.key](c, w, x, y, scan)
        loss.backward()
        optimiser.step()
        return loss.item(), spikes[0].detach().float().mean().item()

    return step
