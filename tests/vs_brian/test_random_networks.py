"""Random networks: Brian2, the interpreter and the kernels agree on values, and the last two on
gradients. For a long run, set BRAINLEARN_RANDOM_NETWORKS to the number of networks."""

import os

import brian2 as b2
import numpy as np
import torch
from brian2 import Hz, ms
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from oracles import assert_close

import brainlearn as bl

DURATION = 6 * ms
one_of = st.sampled_from

# A term in the equation of v, the methods that can integrate it, and the equations that it needs.
ANY_METHOD = ["exact", "euler", "exponential_euler", "rk2", "rk4"]
TERMS = {
    "0.3*wave(t)": (ANY_METHOD, ""),
    "0.2*level": (ANY_METHOD, ""),
    "slow": (ANY_METHOD, "slow = 0.2*sin(3*v) + 0.1*rand() : 1 (constant over dt)"),
    "0.2*other": (ANY_METHOD, "other : 1 (linked)"),
    "g*(0.5 - v)": (["exponential_euler", "euler", "rk4"], ""),
    "0.1*tanh(v)*int(flag)": (["euler", "rk2"], ""),
    "0.1*(g - 0.37)/(1 - exp(0.37 - g))": (["exponential_euler", "rk2"], ""),
    "0.1*sqrt(tau)*xi": (["euler", "heun"], ""),
    "0.1*sqrt(tau)*v*xi_a + 0.1*sqrt(tau)*xi_b": (["heun"], ""),
}
REFRACTORY = [False, 0.47 * ms, "(0.2 + 0.03*i)*ms", "v < 0.07 and t - lastspike < 1*ms"]
THRESHOLDS = ["v > 1", "v >= 1 + 0.1*a", "v > 1 and not (flag and g > 0.4)", "v > 1.1 or g > 0.83"]
RESETS = ["v = 0", "v -= 0.93; a += 0.2", "v = 0.1*rand(); n += 1; flag = n % 2 == 1"]
REGULARLY = [
    "level = 0.8*level + 0.1; v += 0.01*level",
    "a = 0.9*a + 0.02*poisson(1.5)",
    "g += 0.02*randn(); flag = g > 0.1",
]
# The equations of a synapse, its on_pre and its on_post.
SYNAPSES = [
    ("", "v_post += w", None),
    ("", "g_post += w*(1 + 0.3*a_pre); n_post += 1", None),
    ("", "g_post = 0.13", None),  # on v, the numpy target would overlook refractoriness
    ("", "v_post *= 1 - abs(w)", None),
    ("", "g_post = clip(g_post + 0.11, 0, 0.5)", None),
    ("", "v_post += w*int(rand() < 0.6)", None),
    ("", "a_pre += w", "g_post -= 0.1*w"),
    ("dx/dt = (0.5 - x)/(2*ms) : 1 (clock-driven)", "g_post += w*x; x *= 0.6", None),
    (
        "dx/dt = -x/tau_g : 1 (event-driven)\ndy/dt = -y/(3*ms) : 1 (event-driven)",
        "v_post += w; x += 0.02; w = clip(w + y, -0.3, 0.3)",
        "y -= 0.021; w = clip(w + x, -0.3, 0.3)",
    ),
    ("total{k}_post = 0.2*w*(v_pre - v_post) : 1 (summed)", None, None),
    ("total{k}_post = w*x : 1 (summed)\ndx/dt = -x/ms : 1 (clock-driven)", "x += 0.3", None),
]
SLOTS = ["start", "before_groups", "after_groups", "after_thresholds", "before_resets", "end"]
MOST_SYNAPSES = 3


class Builder:
    def __init__(self, draw):
        self.draw, self.objects, self.groups, self.train = draw, [], [], []
        self.clocks = [b2.Clock(dt * ms) for dt in (0.1, 0.1, 0.05, 0.25)]
        self.namespace = {"wave": b2.TimedArray(np.random.rand(9), dt=1 * ms), "tau_g": 1.7 * ms}

    def add(self, kind, *args, **options):
        """Named by position, since names decide ties in the schedule."""
        note(f"{kind.__name__} {args} {options}")
        self.objects.append(kind(*args, name=f"object{len(self.objects)}", **options))
        return self.objects[-1]

    def sometimes(self):
        return self.draw(one_of([False, False, True]))

    def clock(self):
        return self.draw(one_of(self.clocks)) if self.sometimes() else self.clocks[0]

    def part(self, group):
        if isinstance(group, b2.SpikeGeneratorGroup) or "other" in group.variables:
            return group  # Brian2 has no subgroups of these
        start = self.draw(st.integers(0, len(group) - 1))
        stop = self.draw(st.integers(start + 1, len(group)))
        return group[start:stop] if self.sometimes() else group

    def group(self):
        draw = self.draw
        term, refractory = draw(one_of([*TERMS])), draw(one_of(REFRACTORY))
        methods, needed = TERMS[term]
        totals = [f"total{k}" for k in range(MOST_SYNAPSES)]
        flag = "" if refractory is False or self.sometimes() else "(unless refractory)"
        model = [
            f"dv/dt = (drive - v + g + {' + '.join(totals)} + {term})/tau : 1 {flag}",
            "dg/dt = -g/tau_g : 1\ndrive : 1\ntau : second\na : 1\nn : integer\nflag : boolean",
            "level : 1 (shared)",
            *(f"{total} : 1" for total in totals),
            needed,
        ]
        group = self.add(
            b2.NeuronGroup,
            draw(one_of([7, 1, 3, 18, 67])),
            "\n".join(model),
            method=draw(one_of(methods)),
            threshold=draw(one_of(THRESHOLDS)),
            reset=draw(one_of(RESETS)),
            refractory=refractory,
            events={"mid": "v > 0.5 and v < 0.6"},
            clock=self.clock(),
            order=draw(st.integers(-1, 1)),
        )
        group.v, group.drive, group.tau = "rand()", "1.3 + rand()", "(2 + rand())*ms"
        if "linked" in needed:
            leader = self.groups[0] if self.groups else group
            index = np.random.randint(len(leader), size=len(group))
            group.other = b2.linked_var(leader, "drive" if leader is group else "g", index=index)
        self.groups.append(group)
        self.train += [group.drive, group.tau]
        self.extras(group)

    def extras(self, group):
        draw = self.draw
        if self.sometimes():
            group.run_on_event("mid", "g += 0.03*v")
        if self.sometimes():
            code, when = draw(one_of(REGULARLY)), draw(one_of(SLOTS))
            note(f"{group.name} runs '{code}' at {when}")
            group.run_regularly(code, clock=self.clock(), when=when)
        if self.sometimes():
            sources = draw(one_of([20, 5000]))
            self.objects.append(b2.PoissonInput(group, "v", sources, 100 * Hz, 0.4 / sources))
        self.add(b2.SpikeMonitor, self.part(group), variables=draw(one_of([None, "g"])))
        if self.sometimes():
            self.add(b2.PopulationRateMonitor, self.part(group))
        if self.sometimes():
            self.add(b2.EventMonitor, group, "mid")
        options = {"record": True, "when": draw(one_of(SLOTS)), "clock": self.clock()}
        self.add(b2.StateMonitor, self.part(group), ["v", "n"], **options)

    def source(self):
        kind = self.draw(one_of(["group", "group", "generator", "poisson"]))
        if kind == "group":
            return self.draw(one_of(self.groups))
        if kind == "poisson":
            return self.add(b2.PoissonGroup, 9, "(200 + 50*i)*Hz", clock=self.clock())
        step, neuron = np.nonzero(np.random.rand(40, 5) < 0.15)
        return self.add(b2.SpikeGeneratorGroup, 5, neuron, step * 0.25 * ms, clock=self.clock())

    def synapses(self, k):
        draw, source = self.draw, self.source()
        neurons = isinstance(source, b2.NeuronGroup)
        model, on_pre, on_post = draw(
            one_of([each for each in SYNAPSES if neurons or "_pre" not in str(each)])
        )
        delays = draw(one_of(["none", "same", "mixed"])) if on_pre else "none"
        synapses = self.add(
            b2.Synapses,
            self.part(source),
            self.part(draw(one_of(self.groups))),
            "w : 1\n" + model.format(k=k),
            on_pre=on_pre,
            on_post=on_post,
            on_event="mid" if neurons and self.sometimes() else "spike",
            delay=0.35 * ms if delays == "same" else None,
            clock=self.clock(),
        )
        wiring = draw(
            one_of([{}, {"p": 0.5}, {"p": 0.08}, {"p": 0.5, "n": 2}, {"condition": "i == j"}])
        )
        note(f"{synapses.name} has {wiring} and {delays} delays")
        synapses.connect(**wiring)
        if len(synapses):
            synapses.w = "0.5*randn()/sqrt(N_pre)"
            self.train.append(synapses.w)
            if delays == "mixed":
                synapses.delay = "1.2*ms*rand()"
        if on_pre and self.sometimes():
            synapses.pre.when = draw(one_of(SLOTS))
        synapses.active = draw(st.integers(0, 9)) < 9


def gradients(model, call):
    """Of a fixed random projection of all results. But for the rates, they are of order 1."""
    out, generator, loss = model(seed=3, **call), torch.Generator().manual_seed(0), 0
    for name, member in out.members.items():
        for variable in sorted({*member.variables} - {"lastspike", "lastupdate"}):
            value = getattr(out[name], variable)
            weights = torch.randn(value.shape, generator=generator)
            loss = loss + (value * weights).sum() * (1e-3 if variable == "rate" else 1)
    return torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)


@settings(
    max_examples=int(os.environ.get("BRAINLEARN_RANDOM_NETWORKS", 3)),
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # shrinking would compile hundreds of networks
    suppress_health_check=list(HealthCheck),
)
@given(st.data())
def test_random_network(data):
    b2.seed(data.draw(st.integers(0, 2**16)))
    builder = Builder(data.draw)
    for _ in range(data.draw(st.integers(1, 2))):
        builder.group()
    for k in range(data.draw(st.integers(1, MOST_SYNAPSES))):
        builder.synapses(k)
    net, namespace = b2.Network(builder.objects), builder.namespace
    if builder.sometimes():
        net.schedule = data.draw(st.permutations(net.schedule))
    if builder.sometimes():
        net.run(1.5 * ms, namespace=namespace)

    call = {"duration": DURATION, "trials": data.draw(one_of([2, 1, 9]))}
    found = []
    for backend in ("torch", "cpp"):
        model = bl.mirror(net, None, [*builder.train, "tau_g"], namespace, torch.float64, backend)
        options = {"simulators": "numpy", "namespace": namespace, "tolerance": 1e-9}
        report = bl.compare(model, net, duration=DURATION, **options)
        assert report.matches, f"{backend}: {report}"
        found.append(gradients(model, call))
    scale = max(float(gradient.abs().max()) for gradient in found[0])
    assert 0 < scale < np.inf
    for value, expected, actual in zip(model.trained, *found, strict=True):
        # A gradient that cancels to nothing has only rounding errors for its own scale.
        tolerance = 1e-8 * max(1, 1e-6 * scale / float(expected.abs().max().clamp(min=1e-300)))
        assert_close(actual, expected, tolerance, value.selection.name)
