"""Noisy cells of many kinds, on which gradients are held against central differences.

Voltages are in mV and have no unit. ``u`` is the input, with mean ``drive``. ``weight`` adds to it
as a synapse does, through a variable of its own, and ``leak`` scales the leak. ``drives`` has the
mean and the deviation of the input where fluctuations make the cell fire, and where the mean does.
``steps`` are the shortest and the longest stable ``dt``, in ms.
"""

from dataclasses import dataclass, field, replace

import brian2 as b2
from brian2 import ms

NOISE = "z = weight + (z - weight)*exp(-dt/(5*ms)) + sd*sqrt(-expm1(-2*dt/(5*ms)))*randn()"


@dataclass(frozen=True)
class Cell:
    model: str
    cutoff: float
    drives: tuple[tuple[float, float], ...]
    reset: str | None = None
    refractory: object = False
    afterwards: str | None = None  # what a synapse onto itself does, 0.8 ms after a spike
    start: dict = field(default_factory=dict)
    steps: tuple[float, ...] = (0.02, 1)
    method: str = "euler"
    watched: str = "v"

    def network(self, drive, sd, dt, size=64):
        options = {"reset": self.reset, "refractory": self.refractory, "dt": dt * ms}
        cells = b2.NeuronGroup(
            size,
            f"{self.model}\nu = drive + sd*(i/(N - 1.0) - 0.5) + z : 1\nz : 1",
            self.method,
            threshold=f"{self.watched} > {self.cutoff}",
            namespace={"drive": float(drive), "sd": float(sd), "leak": 1.0, "weight": 0.0},
            name="cells",
            **options,
        )
        cells.run_regularly(NOISE)
        cells.set_states({"v": -66, **self.start})
        net = b2.Network(cells, b2.SpikeMonitor(cells, name="spikes"))
        if self.afterwards:
            ending = b2.Synapses(cells, cells, on_pre=self.afterwards, delay=0.8 * ms, dt=dt * ms)
            ending.connect(j="i")
            net.add(ending)
        return net


def _lif(drives=((14, 4), (21, 1)), extra="", flag="", **options):
    model = f"dv/dt = (leak*(-68 - v) + u{extra and ' - a'})/(15*ms) : 1 {flag}\n{extra}"
    return Cell(model, -52, drives, **options)


def _spiking(model, drives, cutoff=-10, **options):
    options = {"steps": (0.02, 0.1), "method": "exponential_euler", **options}
    return Cell(model, cutoff, drives, refractory=f"v > {cutoff}", **options)


_ADEX = Cell(
    """dv/dt = (leak*(-68 - v) + 2*exp(clip((v + 52)/2, -50, 30)) - a + u)/(12*ms) : 1
    da/dt = (0.2*(v + 68) - a)/(120*ms) : 1""",
    -40,
    ((17, 3), (26, 1)),
    "v = -60; a += 3",
)
_IZHIKEVICH = Cell(
    """dv/dt = (0.04*v**2 + 5*v + 140 + (leak - 1)*0.3*(-65 - v) - a + u)/ms : 1
    da/dt = 0.02*(0.2*v - a)/ms : 1""",
    30,
    ((3, 1.5), (9, 0.5)),
    "v = -65; a += 6",
    start={"a": -13},
)
_WANG_BUZSAKI = _spiking(
    """dv/dt = (35*m**3*h*(55 - v) + 9*n**4*(-90 - v) + 0.1*leak*(-65 - v) + u)/ms : 1
    m = am/(am + 4*exp(-(v + 60)/18)) : 1
    am = 1/exprel(-(v + 35)/10) : 1
    dh/dt = 5*(0.07*exp(-(v + 58)/20)*(1 - h) - h/(1 + exp(-(v + 28)/10)))/ms : 1
    dn/dt = 5*(0.1/exprel(-(v + 34)/10)*(1 - n) - 0.125*exp(-(v + 44)/80)*n)/ms : 1""",
    ((0.1, 0.4), (0.6, 0.1)),
    start={"h": 0.8, "n": 0.08},
    steps=(0.02, 0.05),
    method="euler",
)
_TRAUB = """dv/dt = (50*m**3*h*(50 - v) + g_K*(-90 - v) + 0.1*leak*(-70 - v) + u)/ms : 1
    g_K = {g_K}*n**4{slow} : 1
    dm/dt = (1.28/exprel((-43 - v)/4)*(1 - m) - 1.4/exprel((v + 16)/5)*m)/ms : 1
    dh/dt = (0.128*exp((-39 - v)/18)*(1 - h) - 4/(1 + exp((-16 - v)/5))*h)/ms : 1
    dn/dt = (0.16/exprel((-41 - v)/5)*(1 - n) - 0.5*exp((-46 - v)/40)*n)/ms : 1"""

CELLS = {
    "LIF": _lif(flag="(unless refractory)", reset="v = -63", refractory=3 * ms),
    "LIF, subtractive reset": _lif(reset="v -= 11"),
    "LIF, fast": _lif(((30, 20), (50, 2)), reset="v = -63"),
    "LIF, adaptive": _lif(((18, 4), (30, 1)), "da/dt = -a/(100*ms) : 1", reset="v = -63; a += 3"),
    "LIF, drawn peak": _lif(reset="v = 40", refractory=4 * ms, afterwards="v = -63"),
    "LIF, added peak": _lif(reset="v += 80", refractory=4 * ms, afterwards="v -= 88"),
    "LIF, reset by a synapse": _lif(refractory=2 * ms, afterwards="v = -63"),
    "LIF, peak and conductance": Cell(
        "dv/dt = (leak*(-68 - v) + g*(-70 - v) + u)/(15*ms) : 1\ndg/dt = -g/ms : 1",
        -52,
        ((14, 4), (21, 1)),
        "v = 30; g += 40",
        3 * ms,
        method="exponential_euler",
    ),
    "AdEx": _ADEX,
    "AdEx, cut off at 0": replace(_ADEX, cutoff=0),
    "AdEx, bursting": replace(_ADEX, reset="v = -47; a += 6"),
    "exponential": Cell(
        "dv/dt = (leak*(-65 - v) + 3.5*exp(clip((v + 60)/3.5, -50, 30)) + u)/(10*ms) : 1",
        -30,
        ((0, 4), (6, 1)),
        "v = -68",
    ),
    "quadratic": Cell(
        "dv/dt = (v**2 - (leak - 1)*(v + 3) + u)/(10*ms) : 1",
        20,
        ((-0.3, 1.5), (1, 0.2)),
        "v = -20",
        start={"v": -1},
        steps=(0.02, 0.2),
    ),
    "Izhikevich": _IZHIKEVICH,
    "Izhikevich, fast spiking": replace(
        _IZHIKEVICH, model=_IZHIKEVICH.model.replace("0.02*", "0.1*"), reset="v = -65; a += 2"
    ),
    "Wang-Buzsaki": _WANG_BUZSAKI,
    "Wang-Buzsaki, cut off at 15": replace(_WANG_BUZSAKI, cutoff=15, refractory="v > 15"),
    "Hodgkin-Huxley": _spiking(
        """dv/dt = (120*m**3*h*(50 - v) + 36*n**4*(-77 - v) + 0.3*leak*(-54.4 - v) + u)/ms : 1
        dm/dt = ((1 - m)/exprel(-(v + 40)/10) - 4*exp(-(v + 65)/18)*m)/ms : 1
        dh/dt = (0.07*exp(-(v + 65)/20)*(1 - h) - h/(1 + exp(-(v + 35)/10)))/ms : 1
        dn/dt = (0.1*(1 - n)/exprel(-(v + 55)/10) - 0.125*exp(-(v + 65)/80)*n)/ms : 1""",
        ((2, 3), (14, 2)),
        start={"m": 0.05, "h": 0.6, "n": 0.32},
    ),
    "Traub-Miles": _spiking(
        _TRAUB.format(g_K=30, slow=""), ((1.3, 0.6), (2.8, 0.2)), start={"h": 1}
    ),
    "Traub-Miles, M current": _spiking(
        _TRAUB.format(g_K=5, slow=" + 0.3*p")
        + """
        dp/dt = (1/(1 + exp(-(v + 35)/10)) - p)*speed/(600*ms) : 1
        speed = 3.3*exp((v + 35)/20) + exp(-(v + 35)/20) : 1""",
        ((2.6, 0.8), (5, 0.2)),
        start={"h": 1, "p": 0.05},
    ),
    "Morris-Lecar": _spiking(
        """dv/dt = (g_Ca*(120 - v) + 8*n*(-84 - v) + 2*leak*(-60 - v) + u)/(20*ms) : 1
        g_Ca = 2*(1 + tanh((v + 1.2)/18)) : 1
        dn/dt = (0.5*(1 + tanh((v - 12)/17.4)) - n)*cosh((v - 12)/34.8)/(15*ms) : 1""",
        ((36, 15), (55, 2)),
        cutoff=10,
        steps=(0.02, 1),
        method="euler",
    ),
}
