"""``bl.metrics`` against Elephant, and their gradients against central differences."""

import brian2 as b2
import neo
import numpy as np
import pytest
import quantities as pq
import torch
from brian2 import DimensionMismatchError, Hz, ms, second
from elephant import statistics
from elephant.conversion import BinnedSpikeTrain
from elephant.spectral import welch_psd
from elephant.spike_train_correlation import correlation_coefficient
from elephant.spike_train_dissimilarity import van_rossum_distance
from numpy.testing import assert_allclose

import brainlearn as bl
from brainlearn import metrics

pytestmark = pytest.mark.filterwarnings("ignore:::elephant", "ignore:::quantities", "ignore:::neo")
DURATION, TRIALS = 400 * ms, 3


def noisy_cells(size, drive):
    model = """dv/dt = (mu*gain + 0.3*sin(2*pi*20*Hz*t) - v)/tau + 0.35*xi/sqrt(tau) : 1
               gain : 1 (constant)"""
    rules = {"threshold": "v > 1", "reset": "v = 0", "namespace": {"mu": 1.0, "tau": 10 * ms}}
    cells = b2.NeuronGroup(size, model, "euler", dt=0.5 * ms, **rules)
    cells.gain = drive
    return b2.Network(cells, b2.SpikeMonitor(cells, name="spikes"))


@pytest.fixture(scope="module", params=[False, True], ids=["sparse", "with gradient"])
def run(request):
    """Spikes of which one train is silent, and the same as Neo's trains by trial and neuron."""
    model = bl.mirror(noisy_cells(5, [-3, 0.7, 1, 1.2, 2]), train="mu", dtype=torch.float64)
    with torch.set_grad_enabled(request.param):
        out = model(duration=DURATION, trials=TRIALS, seed=0)
    return out["spikes"], [[*each.spiketrains] for each in out.to_neo().segments]


def same(ours, theirs):
    assert_allclose(ours.detach().numpy(), np.asarray(theirs, float), rtol=1e-7, atol=1e-9)


def test_van_rossum_distances(run):
    spikes, trains = run
    random = np.random.default_rng(0)
    target = [neo.SpikeTrain(random.random(n) * 400, 400, "ms") for n in (0, 1, 30)]
    expected = [
        [van_rossum_distance([each, own], 7 * pq.ms)[0, 1] for each in row]
        for row, own in zip(trains, target, strict=True)
    ]
    same(metrics.van_rossum(spikes, target, 7 * ms), expected)
    same(metrics.van_rossum(target, spikes, 7 * ms), expected)
    assert not metrics.van_rossum(spikes, trains).any()


def test_statistics(run):
    spikes, trains = run
    by_neuron, width = [[*each] for each in zip(*trains, strict=True)], 30 * pq.ms
    rates = [statistics.time_histogram(each, width, output="rate") for each in by_neuron]
    same(metrics.psth(spikes, 30 * ms), np.hstack([x.rescale("Hz").magnitude for x in rates]))
    same(metrics.fano_factor(spikes), [statistics.fanofactor(each) for each in by_neuron])
    cvs = [[statistics.cv(statistics.isi(x)) if len(x) > 2 else np.nan for x in r] for r in trains]
    same(metrics.cv(spikes), cvs)
    binned = [BinnedSpikeTrain(row, width) for row in trains]
    same(metrics.correlation(spikes, 30 * ms), [correlation_coefficient(x) for x in binned])
    counts = np.hstack([each.to_array() for each in binned])[1:]
    same(metrics.fano_factor(spikes, 30 * ms)[1:], counts.var(1) / counts.mean(1))


@pytest.mark.parametrize("resolution", [None, 10, 12])
def test_spectra(run, resolution):
    spikes, trains = run
    ours = {"resolution": resolution and resolution * Hz}
    frequencies, power = metrics.spectrum(spikes, **ours)
    for own, row in zip(power, trains, strict=True):
        rate = statistics.time_histogram(row, 1 * pq.ms, output="rate").rescale("Hz")
        theirs = welch_psd(rate, frequency_resolution=resolution and resolution * pq.Hz)
        same(frequencies, theirs[0].rescale("Hz"))
        same(own, theirs[1].magnitude[0] * float(theirs[1].units.simplified))
    step = float(frequencies[1]) * Hz
    same(
        metrics.band_power(spikes, 1.5 * step, 4 * step, **ours),
        (power[:, 2:5] @ torch.tensor([1, 1, 0.5]).double()).detach() * float(step),
    )


def test_a_rate_monitor_gives_the_spectrum_of_its_spikes():
    b2.prefs.codegen.target = "numpy"
    cells = noisy_cells(8, 1.2)["spikes"].source
    spikes, rate = b2.SpikeMonitor(cells[2:]), b2.PopulationRateMonitor(cells[2:])
    net = b2.Network(cells, spikes, rate)
    with pytest.raises(ValueError, match="must have run"):
        metrics.spectrum(rate)
    net.run(100 * ms, namespace={})
    same(metrics.population_rate(rate, cells.dt)[0], rate.rate_[:])
    theirs = welch_psd(rate.rate_[:], fs=2000 * pq.Hz)[1]
    same(metrics.spectrum(rate, 0.5 * ms)[1][0], theirs)
    model = bl.mirror(net, train="mu", dtype=torch.float64)
    out = model(duration=100 * ms, trials=2)
    for window in None, ([110, 120.5] * ms, [180, 190.5] * ms):
        ours, counted = (
            metrics.band_power(out[each], 20 * Hz, 200 * Hz, window=window)
            for each in (rate, spikes)
        )
        same(ours, counted.detach())
    slopes = (torch.autograd.grad(x.sum(), model.parameters(), None, True) for x in (ours, counted))
    same(*(each[0] for each in slopes))


def test_options_may_be_in_neos_units(run):
    spikes, trains = run
    window = trains[0][0].t_start, [300, 300, 300] * pq.ms
    ours = metrics.band_power(spikes, 0.02 * pq.kHz, 80 * pq.Hz, 2 * pq.ms, 10 * pq.Hz, window)
    same(
        ours, metrics.band_power(spikes, 20 * Hz, 80 * Hz, 2 * ms, 10 * Hz, (0, 300 * ms)).detach()
    )
    with pytest.raises(DimensionMismatchError, match="bin needs units of time"):
        metrics.psth(spikes, 2 * pq.mV)
    with pytest.raises(DimensionMismatchError, match="units of frequency"):
        metrics.band_power(spikes, 20, 80 * Hz)


def test_a_spike_at_a_trains_very_stop_counts_as_in_elephant():
    trains = [neo.SpikeTrain(times, 100, "ms") for times in ([10, 60, 100], [30], [])]
    same(metrics.van_rossum(trains, trains[1])[:, 0], van_rossum_distance(trains, 10 * pq.ms)[1])
    same(metrics.fano_factor(trains), [statistics.fanofactor(trains)])
    same(metrics.van_rossum(trains[0], [], window=(60.5 * ms, 100 * ms)), [[0]])


def test_a_mapping_goes_by_its_neurons_numbers():
    assert not metrics.van_rossum({1: [3] * ms, 0: []}, {0: [], 1: [3] * ms}).any()


def test_windows_align_trials(run):
    spikes, trains = run
    starts = np.array([0, 100, 155.5])
    cut = [
        [
            x.times[(x >= t * pq.ms - 1e-9 * pq.s) & (x < (t + 199.9) * pq.ms)] - t * pq.ms
            for x in row
        ]
        for row, t in zip(trains, starts, strict=True)
    ]
    window, whole = (starts * ms, (starts + 200) * ms), (0 * ms, 200 * ms)
    same(metrics.psth(spikes, 20 * ms, window), metrics.psth(cut, 20 * ms, whole))
    same(metrics.cv(spikes, window), metrics.cv(cut))
    same(metrics.van_rossum(spikes, [], window=window), metrics.van_rossum(cut, []))


def test_coincidence_factor_counts_each_spike_once():
    target, window = [10, 50, 52, 300, 700] * ms, (0 * ms, 1 * second)
    trains = [target, [12, 51, 302.1, 500] * ms, [], [9, 10, 11] * ms]
    chance = 2 * 0.002 * 5
    expected = [
        (met - 5 * chance) / ((n + 5) / 2 * (1 - chance))
        for met, n in [(5, 5), (2, 4), (0, 0), (1, 3)]
    ]
    same(metrics.coincidence_factor(trains, target, window=window)[:, 0], expected)
    assert metrics.coincidence_factor([], [], window=window) == 1


def test_every_form_of_spikes_gives_the_same():
    times = [[1, 4, 9, 30] * ms, [2, 3, 20] * ms]
    source = b2.SpikeGeneratorGroup(2, [0] * 4 + [1] * 3, np.r_[times[0], times[1]] * second)
    net = b2.Network(source, monitor := b2.SpikeMonitor(source))
    out = bl.mirror(net, backend="torch")(duration=40 * ms)
    net.run(40 * ms)
    block, encoded = out.to_neo(), bl.encoders.events([(monitor.t[:], monitor.i[:])], 2, 40 * ms)
    forms = [out[monitor], monitor, monitor.spike_trains(), [times], encoded, block]
    for form in *forms, block.segments[0], block.segments[0].spiketrains:
        found = metrics.psth(form, 10 * ms, (0 * ms, 40 * ms))
        assert_allclose(found, [[300, 200], [0, 0], [0, 100], [100, 0]], rtol=1e-6)


ONE = [1, 5, 9] * ms
APART = [neo.SpikeTrain([], start + 1, "s", t_start=start) for start in (0, 5)]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: metrics.cv([1.0, 2, 3]), DimensionMismatchError, "units of time"),
        (lambda: metrics.cv(torch.ones(1, 5, 2)), ValueError, "how long its steps are"),
        (lambda: metrics.cv("spikes"), TypeError, "expected spikes"),
        (lambda: metrics.cv([[ONE], [ONE, ONE]]), ValueError, "same number of trains"),
        (lambda: metrics.psth(ONE, 1 * ms), ValueError, "give a window"),
        (lambda: metrics.psth(ONE, 1, (0, 9 * ms)), DimensionMismatchError, "bin needs units"),
        (lambda: metrics.psth(ONE, 10 * ms, (0, 9 * ms)), ValueError, "longer than"),
        (lambda: metrics.psth([ONE] * 2, 1 * ms, (0, [5, 9] * ms)), ValueError, "one length"),
        (lambda: metrics.psth([APART], 1 * ms), ValueError, "not recorded at the same time"),
        (lambda: metrics.fano_factor(ONE), ValueError, "several counts"),
        (lambda: metrics.correlation([ONE] * 2, 1 * ms), ValueError, "several neurons"),
        (lambda: metrics.van_rossum([ONE] * 2, [[ONE] * 2]), ValueError, r"give \[trains\]"),
        (lambda: metrics.band_power(ONE, 0 * Hz, 600 * Hz), ValueError, "500 Hz"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_van_rossum_has_the_gradient_of_its_quadratic_form():
    out = bl.mirror(noisy_cells(2, 1), train="mu", dtype=torch.float64)(duration=60 * ms, seed=0)
    spikes, target = out["spikes"].spikes, [-3, 7.3, 20, 41.9] * ms
    found = metrics.van_rossum(out["spikes"], target, 5 * ms)
    times = torch.cat([out["spikes"].t, torch.tensor(target[1:] / second)])
    sizes = torch.cat([spikes[0], -torch.ones(3, 2)])
    expected = (sizes * ((-(times[:, None] - times).abs() / 0.005).exp() @ sizes)).sum(0).sqrt()
    same(found[0], expected.detach())
    same(*(torch.autograd.grad(each.sum(), spikes)[0] for each in (found, expected)))


@pytest.mark.parametrize(
    ("metric", "verdicts"),
    [
        (lambda x: metrics.van_rossum(x, np.arange(0, 300, 8) * ms, 50 * ms), {"agrees"}),
        (lambda x: metrics.psth(x, 10 * ms).mean(1).square(), {"agrees"}),
        (lambda x: metrics.band_power(x, 10 * Hz, 35 * Hz), {"agrees", "too small", "too large"}),
        (lambda x: metrics.fano_factor(x, 50 * ms), {"agrees"}),
        (lambda x: metrics.correlation(x, 10 * ms), {"agrees", "too small"}),
        (metrics.cv, {"dead"}),
        (lambda x: metrics.coincidence_factor(x, np.arange(12, 300, 50) * ms), {"dead"}),
    ],
    ids=["van_rossum", "psth", "band_power", "fano_factor", "correlation", "cv", "coincidence"],
)
def test_gradients_are_as_good_as_their_docstrings_say(metric, verdicts):
    model = bl.mirror(noisy_cells(60, 0.7), train="mu")

    def loss(model):
        return metric(model(duration=300 * ms, trials=4)["spikes"]).nanmean()

    assert bl.check_gradient(model, loss)["mu"].verdict in verdicts
