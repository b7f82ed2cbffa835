"""Callbacks as published code has them. Each takes a `Pools`, and gives one function or several."""

import math
import random
import weakref
from types import SimpleNamespace

import brian2 as b2
import numpy as np
from brian2 import ms, mV
from numpy.fft import irfft, rfft
from scipy import sparse, special, stats
from scipy.interpolate import interp1d
from scipy.linalg import circulant
from scipy.signal import fftconvolve, lfilter

N = 24
MODEL = """
dv/dt = (gain*(1.3 + 0.02*pooled + cue + 0.1*level) + lateral/(50*mV) - v)/(4*ms) : 1
ds/dt = -s/(10*ms) : 1
twice = 2*s*scale : 1
pooled : 1
cue : 1
gain : 1
lateral : volt
level : 1 (shared)
"""
GENERATOR = np.random.default_rng(0)
DENSE = GENERATOR.normal(size=(N, N))
KERNEL = np.exp(2 * np.cos(np.linspace(0, 2 * np.pi, N, endpoint=False))) / 9


def pools(make, **schedule):
    cells = b2.NeuronGroup(
        N, MODEL, threshold="v > 1", reset="v = 0; s += 0.5*(1 - s)", method="euler",
        namespace={"scale": 1.5}, name="cells",
    )  # fmt: skip
    cells.v, cells.s, cells.gain = "rand()", "0.3*rand()", "1 + 0.1*rand()"
    links = b2.Synapses(cells, cells, "w : 1", on_pre="v += 0.01*w", name="links")
    links.connect("abs(i - j) < 3")
    links.w = "rand()"
    parts = SimpleNamespace(cells=cells, links=links, halves=[cells[:10], cells[10:]])
    parts.net = b2.Network(cells, links)
    made = make(parts)
    for function in made if isinstance(made, tuple) else [made]:
        parts.net.add(b2.NetworkOperation(function, **schedule))
    return parts


def sums_and_means(p):
    def callback():
        p.cells.pooled = sum(p.cells.s) + np.sum(p.halves[0].s_) - p.cells.s[3:9].sum()
        p.cells.level = np.mean(p.cells.v) + p.cells.s[:].std() + b2.mean(p.cells.twice[:])
        p.cells.cue = 0.1 * np.mean([p.cells.s, p.cells.v], axis=0) * np.max([p.cells.s[:]] * 2)
        p.halves[1].lateral = np.average(p.cells.s[:], weights=KERNEL) * mV

    return callback


def attributes_of_self(p):
    class Model:
        def __init__(self):
            self.groups = dict(zip("ab", p.halves, strict=True))
            self.coupling, self.scratch = np.array([[1.7, -0.6], [0.3, 2]]), np.zeros(2)

        def totals(self):
            return self.coupling.dot([sum(group.s) for group in self.groups.values()])

        def callback(self):
            self.latest = self.totals()
            for k, name in enumerate(self.groups):
                self.scratch[k] = float(self.latest[k])
                setattr(self.groups[name], "pooled", self.scratch[k])  # noqa: B010

    return Model().callback


def matrix_products(p):
    thin = sparse.random(N, N, 0.2, "csr", random_state=0)

    def callback():
        p.cells.pooled = DENSE @ p.cells.s + np.dot(p.cells.v, DENSE) + thin.dot(p.cells.s[:])
        p.cells.lateral = np.ones((N, N)).dot(p.cells.s) * mV
        p.cells.cue = 0.1 * (p.links.w[: 4 * N].reshape(N, 4) @ p.cells.s[:4])
        p.cells.level = np.dot(p.cells.s, p.cells.v) / N

    return callback


def convolutions(p):
    spectrum, angles = rfft(KERNEL), np.linspace(0, 6, N)

    def callback():
        p.cells.pooled_ = irfft(np.multiply(spectrum, rfft(p.cells.s)), N)
        padded = np.concatenate((p.cells.s[N // 2 :], p.cells.s, p.cells.s[: N // 2]))
        p.cells.lateral = fftconvolve(KERNEL, padded, "same") * mV
        whole = np.fft.ifft(np.fft.fft(KERNEL) * np.fft.fft(p.cells.v)).real
        p.cells.cue = 0.01 * (whole + np.convolve(p.cells.s, [1, 2, 1], "same"))
        vector = np.sum(p.cells.s[:] * np.exp(1j * angles))
        p.cells.level = abs(vector) + 0.1 * np.angle(vector)

    return callback


def indexed_writes(p):
    chosen = np.array([2, 17, 5])

    def callback():
        p.cells.cue[chosen] = p.cells.s[::-1][:3]
        p.cells.cue[7] += 0.001 * p.cells.v[0]
        p.cells.pooled *= 0.9
        view = p.cells.pooled[:]
        view[::2] += np.roll(p.cells.s, 1)[1::2]
        p.cells.lateral[p.cells.v > 0.8] = 2 * mV
        p.cells.lateral_[np.where(p.cells.v < 0.3)[0]] -= 1e-4
        p.halves[1].cue["v > 0.5"] = "0.1*s + 0.001*i"

    return callback


def loops_over_neurons(p):
    def callback():
        total = 0
        for k in range(N):
            total += p.cells.s[k] ** 2
            p.cells.cue[k] = 0.1 * max(0, min(p.cells.v[k], 0.7)) * math.tanh(p.cells.s[k - 1])
        p.cells.pooled = total + math.log(p.cells.s[0] + 0.01)

    return callback


def extremes_and_conditions(p):
    def callback(t):
        first, second = (np.mean(half.s) for half in p.halves)
        if first > second and t >= 2 * ms:
            p.cells.level = max(p.cells.v) - p.cells.s[:].min()
        elif 3 * ms <= b2.defaultclock.t < 6 * ms or (p.cells.v[:] > 0.97).any():
            p.cells.cue = np.clip(p.cells.s / first, 0, 1.1) * 0.1
        else:
            p.cells.lateral = p.cells.s[np.argmax(p.cells.v)] * b2.exp(-p.net.t / (9 * ms)) * mV
        p.cells.pooled = len(p.cells.spikes) + p.cells.s[p.cells.s > 0.2].sum()

    return callback


def normalised_weights(p):
    def callback():
        totals = np.bincount(p.links.j[:], weights=p.links.w[:] + 0.01 * p.links.s_pre[:])
        p.links.w = 2 * p.links.w[:] / totals[p.links.j[:]]

    return callback


def tables_of_time(p):
    frames, wave = GENERATOR.random((40, N)), b2.TimedArray([0.1, 0.4, 0.2], dt=3 * ms)
    windows = [(k * ms, (k + 0.5) * ms) for k in range(9)]

    def callback(t):
        p.cells.cue = frames[int(t / (5 * ms)) % 40] * wave(t) * np.mean(p.cells.s)
        p.cells.level = np.interp(t / ms, [1, 4, 8], [0, 2, 1])
        for start, end in windows:
            if start <= t < end:
                p.cells.pooled = sum(p.cells.s)

    return callback


def complex_values_and_spikes(p):
    spectrum = rfft(KERNEL)

    def callback(t):
        assert np.all(p.cells.s[:] >= 0), "a negative conductance"
        print("at", t, "%.2f" % np.mean(p.cells.v))  # noqa: UP031
        modes = rfft(p.cells.s)
        p.halves[0].lateral = modes[0] * mV
        p.cells.level = abs(np.mean(np.exp(1j * p.cells.v[:]))) + (modes[1] * modes[2]).real
        p.cells.cue = 0.1 * DENSE[:, p.cells.spikes].sum(1) + 0.01 * DENSE[p.cells.v > -1].mean(0)
        voltages = p.cells.variables["v"].get_value()
        p.cells.variables["pooled"].set_value(irfft(spectrum * modes) + np.r_[voltages[1:], 0])

    return callback


def order_statistics(p):
    def callback():
        v, s = p.cells.v[:], p.cells.s[:]
        p.cells.pooled = np.sort(s) + np.median(s.reshape(4, 6), axis=0).repeat(4) + sorted(v)[-3]
        p.cells.cue *= 0.5
        p.cells.cue[np.argsort(v, kind="stable")[-3:]] += 0.1 * s[:3]
        p.cells.level = np.percentile(v, [30, 85]).sum() + np.corrcoef(v, s)[0, 1] + np.nanstd(v)
        counts = np.histogram(v, N, (0, 1))[0] + np.digitize(v, [0.7, 0.2])
        p.cells.lateral = (counts + np.maximum.accumulate(v) + np.nanmax(s)) * mV

    return callback


def special_functions(p):
    table = interp1d([0.1, 0.5, 0.8], [0, 2, 1], fill_value="extrapolate")

    def callback():
        v, s = p.cells.v[:], p.cells.s[:]
        p.cells.pooled = special.erf(9 * v - 4) + stats.norm.cdf(v, 0.5, 0.1) + table(v)
        p.cells.cue = special.softmax(s) + 0.01 * np.sinc(v) + 0.01 * lfilter([1], [1, -0.5], s)
        p.cells.level = math.erfc(np.float64(v[0])) + special.logsumexp(v)
        pairs = np.outer(v, s) * circulant(KERNEL)
        np.fill_diagonal(pairs, 0)
        p.cells.lateral = (np.einsum("ij,i->j", pairs, s) + np.linspace(0, v[1], N)) * mV

    return callback


def sets_of_spikes(p):
    def callback():
        p.links.w[np.flatnonzero(np.isin(p.links.i[:], p.cells.spikes))] *= 0.9
        p.cells.pooled += np.bincount(p.cells.spikes, minlength=N) + p.cells.s[:]
        if 3 in p.cells.spikes:
            p.cells.level += 0.1

    return callback


def branches_for_each_cell(p):
    cells, gains = p.cells, [0.5, 2.0]

    def callback(t):
        active = 0
        for k in range(N):
            if 0.2 < cells.v[k] <= 0.8 and not cells.s[k] > 0.4:
                excess = cells.v[k] - 0.2
                cells.cue[k] = 0.1 * excess
                sign = 1
            elif cells.v[k] > 0.8 or k == 3:
                active += cells.s[k]
                sign = -cells.s[k]
            else:
                cells.cue[k] *= 0.5
                sign = 0
            cells.lateral[k] = sign * gains[int(t / ms) % 2] * mV
        cells.pooled = [active * v if v > 0.5 else 0 for v in cells.v]
        for k in cells.spikes:
            cells.v[(k + 1) % N] -= 0.05
        p.halves[int(active > 1)].lateral += 1 * mV

    return callback


def reports_of_progress(p):
    p.net.add(spikes := b2.SpikeMonitor(p.cells))

    def report(t):
        print(f"{t / ms:.1f} ms: {spikes.num_spikes} spikes, {spikes.count[:].max()} at most")

    def callback():
        p.cells.pooled = sum(p.cells.s)
        if p.cells.v[0] > 0.5:
            print("rate", len(spikes.t) / N, np.unique(p.cells.v))

    return report, callback


def imported_names_in_two_callbacks(p):
    zeros = np.zeros

    def first():
        p.cells.pooled = zeros(N) + sum(p.cells.s)

    def second():
        p.cells.cue = zeros(N) + 0.1 * p.cells.v[0]

    return first, second


TRACED = [
    sums_and_means,
    attributes_of_self,
    matrix_products,
    convolutions,
    indexed_writes,
    loops_over_neurons,
    extremes_and_conditions,
    normalised_weights,
    tables_of_time,
    complex_values_and_spikes,
    order_statistics,
    special_functions,
    sets_of_spikes,
    branches_for_each_cell,
    reports_of_progress,
    imported_names_in_two_callbacks,
]


def noisy_cues(p):
    own = np.random.default_rng(5)

    def callback(t):
        for half, mean in zip(p.halves, (0.3, 0.1), strict=True):
            half.cue = max(0, np.random.normal(mean, 0.1)) if 2 * ms <= t < 7 * ms else 0
        p.cells.lateral[random.randrange(N)] = own.normal() * mV
        p.cells.pooled = "rand()"

    return callback


def frames_and_a_counter(p):
    frames, seen = iter(GENERATOR.random((300, N)).tolist()), []

    def callback():
        seen.append(1)
        p.cells.cue = np.sort(next(frames)) * 0.3
        if len(seen) > 60:
            p.cells.level = p.cells.level + 0.01

    return callback


def kicks(p):
    def callback(t):
        p.cells.v[np.random.choice(N, 3, replace=False)] += 0.1
        p.cells.s -= 0.001 * np.random.rand(N)
        if round(float(t / ms), 6) in {3.0, 5.5}:
            p.halves[0].v = 0.2

    return callback


def a_filter_bank(p):
    class Feeder:
        def __init__(self):
            self.group, self.name, self.buffer = weakref.ref(p.cells), "cue", []

        def feed(self):
            self.buffer = self.buffer or [*lfilter([0.5], [1, -0.5], np.random.rand(16, N), 0)]
            self.group().variables[self.name].set_value(self.buffer.pop(0))

    return Feeder().feed


def a_stimulus_and_a_pool(p):
    def draw():
        p.cells.cue = 0.2 * np.random.randn(N)

    def pool():
        p.cells.pooled = sum(p.cells.s * p.cells.cue)

    return draw, pool


def coloured_and_single_precision_noise(p):
    noise = SimpleNamespace(now=np.zeros(N))

    def coloured():
        noise.now = 0.9 * noise.now + 0.001 * np.random.randn(N)
        p.cells.v += noise.now

    def single():
        p.cells.v += (0.05 * np.random.randn(N)).astype(np.float32) ** 3 * 99

    return coloured, single


STIMULI = [noisy_cues, frames_and_a_counter, kicks, a_stimulus_and_a_pool, a_filter_bank]
STIMULI += [coloured_and_single_precision_noise]


def noisy_recurrence(p):
    def callback():
        p.cells.pooled = DENSE @ p.cells.s + 0.1 * np.random.randn(N)
        p.cells.lateral = np.random.normal(np.mean(p.cells.v), 0.1 + p.cells.s[:]) * mV
        p.cells.v[np.random.rand(N) < 0.02 * p.cells.v[:]] *= 0.5

    return callback


def noise_for_a_while(p):
    own = np.random.default_rng(1)

    def cue():
        p.cells.cue = np.sort(own.random(N) + b2.rand(N)) * 0.1

    def callback(t):
        if 1 * ms <= t < 6 * ms:
            for k in range(N):
                p.cells.pooled[k] = random.gauss(p.cells.s[k], 0.1) + own.uniform(0, p.cells.v[k])
        chance, chosen = b2.rand(), own.integers(N)
        level = p.cells.s[chosen] * np.random.poisson(2) + own.exponential(t / ms / 9)
        if chance < np.mean(p.cells.v):
            p.cells.level = level

    return cue, callback


NOISY = [noisy_recurrence, noise_for_a_while]
