"""Equation files give the groups that the same strings would give by hand."""

import brian2 as b2
import numpy as np
import pytest
from brian2 import amp, cm, ms, mV, nA, uS
from oracles import assert_matches_brian

import brainlearn as bl

CLEAN = '''
model = """
dv/dt = (drive - v)/tau : volt
"""
threshold = "v > 10*mV"
reset = "v = 0*mV"
method = "euler"
[constants]
tau = "5*ms"
drive = "(2**4 - 1)*mV"
[initial]
v = "-drive/3"
'''
WEIGHTS = {
    "current_lif": 1 * nA,
    "conductance_lif": 0.02 * uS,
    "adaptive_lif": 1 * nA,
    "adex": 2 * nA,
    "izhikevich": 15 * mV / ms,
    "hodgkin_huxley": 1e-5 * amp / cm**2,
    "ei_mnist_cell": 0.3 * uS,
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_each_model_rests_until_driven_and_matches_brian(name):
    model = bl.load_equations(name)
    source, cells = b2.SpikeGeneratorGroup(1, [0, 0], [1, 2] * ms), model.group(2)
    feed = model.synapses(source, cells)
    feed.connect(i=0, j=1)
    feed.w, rest = WEIGHTS[name], cells.v[0]
    net = b2.Network(source, cells, feed, monitor := b2.SpikeMonitor(cells))
    assert assert_matches_brian(net, 8 * ms, "torch") > 0
    assert monitor.count[0] == 0 and abs(cells.v[0] - rest) < 0.05 * mV


def load(tmp_path, text):
    (path := tmp_path / "my cell.toml").write_bytes(text.encode())
    return bl.load_equations(path)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        "# τ in µs\n" + CLEAN.replace(": volt", ": volt  # Spannung über der Membran"),
        CLEAN.replace("5*ms", " 5 ms"),
    ],
    ids=["crlf", "bom", "comments", "spaced units"],
)
def test_files_as_people_save_them(tmp_path, text):
    cells = load(tmp_path, text).group(1)
    b2.Network(cells).run(1 * ms)
    assert cells.v[0] / mV == pytest.approx(15 - 20 * (1 - 0.1 / 5) ** 10)


def test_constants_can_be_changed_or_made_individual(tmp_path):
    model = load(tmp_path, CLEAN)
    cells = model.group(2, drive=6 * mV, per_neuron=["tau"], extra="x : 1", dt=1 * ms, name="cells")
    cells.tau[1] = 2 * ms
    b2.Network(cells).run(1 * ms)
    np.testing.assert_allclose(cells.v / mV, [6 - 8 * 0.8, 6 - 8 * 0.5])
    assert cells.name == "cells" and model.constants["drive"] == 15 * mV
    with pytest.raises(b2.DimensionMismatchError, match="'tau'"):
        model.group(1, tau=5)
    with pytest.raises(ValueError, match="'tua'"):
        model.group(1, tua=5 * ms)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("5*ms", "print(1)", "not a number, a unit"),
        ("5*ms", "5*millis", "'millis'"),
        ("5*ms", "5*ms + 1", "cannot read the value"),
        ("5*ms", "9**9**9", "cannot read the value"),
        ('"-drive/3"', "3", "wrong units for 'v'"),
        ('v = "-', 'u = "-', "'u' has an initial value"),
        ("threshold", "treshold", "unknown entry 'treshold'"),
        ('"euler"', "euler", "line 7"),
        (": volt", "", "dv/dt"),
        ('"euler"', '"eular"', "in 'method', there is no method 'eular'"),
        ('"5*ms"', '"1e999*ms"', "in 'constants.tau'.*not a finite number"),
        ('"5*ms"', "nan", "in 'constants.tau'"),
        ('"euler"', '"euler"\nrefractory = "2"', "in 'refractory'.*no length of time"),
        ('"euler"', '"euler"\nrefractory = "2 msec"', "in 'refractory', cannot read"),
    ],
)
def test_a_bad_file_gets_its_reason(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=f"(?s)my cell.toml.*{message}"):
        load(tmp_path, CLEAN.replace(old, new))


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(FileNotFoundError, match="'izhikevich'"):
        bl.load_equations("izhikevitch")


@pytest.mark.parametrize(
    "period", ["2 ms", "2ms", "2e0*ms", "v > 1e9 mV or t - lastspike < 1.95 ms"]
)
def test_code_may_hold_quantities_as_people_write_them(tmp_path, period):
    text = f"""
    model = "v : volt"
    threshold = "v > -1 mV and t > 0.05ms"
    reset = "v += 0.5 mV"
    refractory = "{period}"
    [synapses.late]
    on_pre = "v += 1e1 mV"
    delay = "1.5 ms"
    """
    cells = (model := load(tmp_path, text)).group(1)
    (loop := model.synapses(cells, cells)).connect()
    b2.Network(cells, loop, spikes := b2.SpikeMonitor(cells)).run(3 * ms)
    np.testing.assert_allclose([*spikes.t / ms, cells.v[0] / mV], [0.1, 2.1, 11])
