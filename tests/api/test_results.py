"""Results in the forms that analysis code takes, and readouts in windows, against Brian2."""

import brian2 as b2
import numpy as np
import pytest
import torch
from brian2 import DimensionMismatchError, Hz, ms, mV, nS, second
from numpy.testing import assert_allclose

import brainlearn as bl
from brainlearn import readouts

DRIVES = torch.tensor([[0.0, 30, 60], [25, 45, 90]], dtype=torch.float64) / 1000


@pytest.fixture(scope="module")
def runs():
    """Results that start at 5 ms, from a mirror and from Brian2, and Brian2's last monitors."""
    b2.prefs.codegen.target = "numpy"
    model = "dv/dt = (I - v)/tau : volt\nI : volt\ng = v/mV*nS/um**2 : siemens/meter**2"
    rules = {"threshold": "v > 20*mV", "reset": "v = 0*mV", "namespace": {"tau": 4 * ms}}
    cells = b2.NeuronGroup(3, model, "exact", **rules)
    net = b2.Network(cells)
    net.run(5 * ms)
    net.add(b2.SpikeMonitor(cells, name="spikes"), b2.PopulationRateMonitor(cells, name="rate"))
    net.add(b2.StateMonitor(cells, ["v", "g"], [2, 0], dt=0.5 * ms, name="trace"))
    model = bl.mirror(net, cells.I, "tau", dtype=torch.float64)
    out = model(DRIVES, duration=30 * ms)
    simulated = bl.simulate(net, {cells.I: DRIVES}, "numpy", duration=30 * ms)
    cells.I_ = DRIVES[1].numpy()
    net.run(30 * ms)
    return model, (out, simulated), net


def test_spike_trains_and_smooth_rates_are_brians(runs):
    _, results, net = runs
    for out in results:
        ours, theirs = out["spikes"].spike_trains(1), net["spikes"].spike_trains()
        assert ours.keys() == theirs.keys() and not len(out["spikes"].spike_trains(0)[0])
        for neuron, times in theirs.items():
            assert_allclose(ours[neuron] / ms, times / ms)
        for window in ("gaussian", 1.3 * ms), ("flat", 2 * ms), (np.array([1, 2, 5]),):
            for monitor in "rate", "spikes":
                found = out[monitor].smooth_rate(*window)[1].detach()
                assert_allclose(found, net["rate"].smooth_rate(*window) / Hz, atol=1e-9)
    with pytest.raises(ValueError, match="needs a width"):
        out["rate"].smooth_rate()
    with pytest.raises(ValueError, match="divided by their sum"):
        out["rate"].smooth_rate([1, 0, -1])
    with pytest.raises(ValueError, match="say which"):
        out["spikes"].spike_trains()
    with pytest.raises(IndexError, match="no trial 2"):
        out["spikes"].spike_trains(2)


def test_neo_gets_brians_records_with_their_units_and_times(runs):
    _, results, net = runs
    for out in results:
        _, segment = out.to_neo().segments
        for train, times in zip(
            segment.spiketrains, net["spikes"].spike_trains().values(), strict=True
        ):
            assert_allclose(train.rescale("ms").magnitude, times / ms)
            assert (float(train.t_start), float(train.t_stop)) == pytest.approx((0.005, 0.035))
        signals, trace = {each.name: each for each in segment.analogsignals}, net["trace"]
        assert_allclose(signals["v"].rescale("mV").magnitude, trace.v.T / mV, atol=1e-9)
        assert_allclose(
            signals["g"].rescale("nS/um**2").magnitude, trace.g.T / nS * b2.um**2, atol=1e-9
        )
        assert_allclose(signals["v"].times.rescale("ms").magnitude, trace.t / ms)
        assert signals["v"].array_annotations["index"].tolist() == [2, 0]
        assert_allclose(signals["rate"].rescale("Hz").magnitude[:, 0], net["rate"].rate / Hz)


def test_readouts_take_a_window_for_each_trial(runs):
    _, results, net = runs
    window = torch.tensor([0.005, 0.0127]), [20, 31] * ms
    inside = [t[(t > 12.65 * ms) & (t < 30.95 * ms)] for t in net["spikes"].spike_trains().values()]
    samples = net["trace"].v[:, (net["trace"].t > 12.7 * ms) & (net["trace"].t < 30.9 * ms)] / mV
    for out in results:
        trace, options = out["trace"].v, {"window": window, "t": out["trace"].t}
        found = (
            readouts.rate(out, "spikes", window),
            readouts.first_spike_time(out, "spikes", window),
        )
        rates, first = (each.detach() for each in found)
        assert_allclose(rates[1], [len(each) / 0.0183 for each in inside])
        assert_allclose(first[1], [each[0] / second - 0.0127 for each in inside], atol=1e-12)
        assert first[0, 0] == pytest.approx(0.015)
        assert_allclose(readouts.mean(trace, mV, **options)[1].detach(), samples.mean(1))
        assert_allclose(readouts.peak(trace, mV, **options)[1].detach(), samples.max(1))


@pytest.mark.parametrize("readout", [readouts.rate, readouts.first_spike_time])
def test_a_window_has_the_gradient_of_a_run_that_ends_with_it(runs, readout):
    model = runs[0]
    cut = readout(model(DRIVES, duration=30 * ms), "spikes", (None, 20 * ms))
    short = readout(model(DRIVES, duration=15 * ms), "spikes")
    ours, theirs = (torch.autograd.grad(x.sum(), model.trained[0].raw)[0] for x in (cut, short))
    assert theirs != 0 and ours == pytest.approx(theirs, rel=0.02)


@pytest.mark.parametrize(
    ("window", "error", "message"),
    [
        ((10, 20), DimensionMismatchError, "units of time"),
        ((0 * ms, 20 * ms), ValueError, "runs from 0.005 to 0.035 s"),
        ((20 * ms, 10 * ms), ValueError, "must rise"),
        ((10 * ms, [20, 21, 22] * ms), ValueError, "each of the 2 trials"),
        (10 * ms, ValueError, r"\(start, stop\)"),
    ],
)
def test_bad_windows_are_refused(runs, window, error, message):
    with pytest.raises(error, match=message):
        readouts.rate(runs[1][0], "spikes", window)
