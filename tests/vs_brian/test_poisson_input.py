"""A PoissonInput whose rate and weight are trained, or given for each trial."""

import brian2 as b2
import pytest
import torch
from brian2 import Hz, ms, mV
from oracles import assert_close, assert_same_gradients

import brainlearn as bl


def driven(inputs=100, size=20, leak=1):
    model = f"dv/dt = -{leak}*v/(5*ms) : volt"
    cells = b2.NeuronGroup(size, model, "euler", threshold=f"v*{leak} > 4*mV", reset="v = 0*mV")
    drive = b2.PoissonInput(cells, "v", inputs, 50 * Hz, weight=0.123456789012 * mV)
    return b2.Network(cells, drive), cells, drive


@pytest.mark.parametrize(
    ("simulator", "inputs"), [("numpy", 8), ("numpy", 100), ("cpp_standalone", 100)]
)
def test_each_trial_has_its_own_rate_and_weight(simulator, inputs):
    net, _, drive = driven(inputs)
    model = bl.mirror(net, inputs=[drive.rate, f"{drive.name}.weight"], dtype=torch.float64)
    rates = torch.tensor([[0.0], [30], [400], [900], [9700]], dtype=torch.float64)
    weights = torch.linspace(1e-4, 3e-4, 5, dtype=torch.float64)[:, None]
    report = bl.compare(model, net, rates, weights, duration=5 * ms, simulators=simulator)
    assert report.matches and report.spikes_compared, report


def test_choosing_them_changes_no_value_and_they_sync():
    net, cells, drive = driven()
    options = {"dtype": torch.float64, "backend": "torch"}
    model = bl.mirror(net, train=[drive.rate, drive.weight], **options)
    plain = bl.mirror(net, **options)(duration=9 * ms, seed=1)
    assert_close(model(duration=9 * ms, seed=1)[cells].v, plain[cells].v)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= 1.7
    for target in net, driven()[0]:
        model.to_brian(target)
        report = bl.compare(model, target, duration=9 * ms, simulators="numpy")
        assert report.matches and report.spikes_compared and not report.differences, report
    assert_close(float(drive.rate), 85)
    with pytest.raises(ValueError, match="drive"):
        model.to_brian(driven(99)[0])


@pytest.mark.parametrize("inputs", [100, 5000])
def test_the_gradient_is_that_of_the_mean(inputs):
    net, cells, drive = driven(inputs, 2000, leak=0)
    model = bl.mirror(net, inputs=[drive.rate, drive.weight], dtype=torch.float64, backend="torch")
    rate, weight = (
        torch.tensor([[x]], dtype=torch.float64, requires_grad=True) for x in (50, 1e-4)
    )
    model(rate, weight, duration=2 * ms, seed=0)[cells].v.mean().backward()
    assert_close(rate.grad, [[inputs * 2e-3 * 1e-4]], 0.02)
    assert_close(weight.grad, [[inputs * 2e-3 * 50]], 0.02)


def test_kernels_have_the_interpreters_gradient():
    net, _, drive = driven()
    assert_same_gradients(net, [drive.rate, drive.weight], call={"duration": 9 * ms})
