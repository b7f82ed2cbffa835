"""The trainer against plain torch loops, unbroken runs and single processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import brian2 as b2
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, Subset, TensorDataset

import brainlearn as bl
from brainlearn.training.history import Epoch, History, Scores


class Classifier(nn.Module):
    """Noisy spiking neurons, and then a torch layer."""

    def __init__(self, weight="0.2*rand()"):
        super().__init__()
        b2.prefs.codegen.target = "numpy"
        b2.seed(0)
        torch.manual_seed(0)
        source = b2.PoissonGroup(4, 0 * b2.Hz, dt=1 * b2.ms)
        cells = b2.NeuronGroup(
            6, "dv/dt = -v/(20*ms) : 1", "euler", threshold="v > 1", reset="v = 0", dt=1 * b2.ms
        )
        feed = b2.Synapses(source, cells, "w : 1", on_pre="v += w", dt=1 * b2.ms)
        feed.connect()
        feed.w = weight
        net = b2.Network(source, cells, feed, b2.SpikeMonitor(cells, name="cells"))
        self.mirror = bl.mirror(net, inputs=source.rates, train=feed.w, backend="torch")
        self.head = nn.Linear(6, 2)
        self.double()

    def forward(self, rates):
        return self.head(self.mirror(rates, duration=8 * b2.ms)["cells"].count)


def classify(model, rates, labels):
    logits = model(rates)
    return {"loss": cross_entropy(logits, labels), "accuracy": logits.argmax(1) == labels}


def patterns(count):
    labels = torch.arange(count) % 2
    return torch.tensor([[900.0, 900, 900, 900], [100, 100, 0, 0]])[labels], labels


def fit(out=None, loss=classify, **options):
    model = Classifier()
    trainer = bl.Trainer(model, loss, out=out, schedule="cosine", clip=1.0, progress=False)
    # The last batch has one example, which leaves a second process with none.
    options = {"epochs": 3, "batch_size": 5, **options}
    return model, trainer.fit(patterns(11), patterns(7), **options)


def weights(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def squared_error(model, x, y):
    return mse_loss(model(x), y)


def line(count=10):
    x = torch.linspace(-1, 1, count)[:, None]
    return x, 3 * x + 1


@pytest.mark.parametrize("wrap", [tuple, lambda t: Subset(TensorDataset(*t), range(10))])
def test_regression_equals_a_plain_loop(wrap):
    ours, plain = nn.Linear(1, 1), nn.Linear(1, 1)
    plain.load_state_dict(ours.state_dict())
    optimiser = torch.optim.Adam(plain.parameters(), lr=0.03)
    annealing = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 6)
    for _ in range(6):
        optimiser.zero_grad()
        squared_error(plain, *line()).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 2.0)
        optimiser.step()
        annealing.step()
    trainer = bl.Trainer(ours, squared_error, schedule="cosine", clip=2.0)
    trainer.fit(wrap(line()), epochs=6)
    torch.testing.assert_close(weights(ours), weights(plain))
    assert trainer.optimiser.param_groups[0]["lr"] == 0.03


def test_a_module_around_a_mirror_learns(capsys):
    model, before = Classifier(), torch.get_rng_state()
    history = bl.Trainer(model, classify).fit(patterns(40), patterns(20), epochs=4, batch_size=8)
    assert history.selected.validation["accuracy"] >= 0.9
    assert f"cells {history[-1].validation.rates['cells']:.1f} Hz" in capsys.readouterr().out
    assert torch.equal(torch.get_rng_state(), before)
    assert not model.mirror._forward_hooks


def test_rates_are_those_of_brian():
    cells = b2.NeuronGroup(3, "dv/dt = k/ms : 1\nk : 1", "euler", threshold="v > 1", reset="v = 0")
    cells.k = [0.13, 0.27, 0.41]
    net = b2.Network(cells, monitor := b2.SpikeMonitor(cells))
    model = bl.mirror(net, train=cells.k, backend="torch")
    trainer = bl.Trainer(model, lambda m, x: m(duration=10 * b2.ms, trials=len(x))[cells].v)
    rates = trainer.evaluate((torch.zeros(2),)).rates
    net.run(10 * b2.ms)
    assert rates == {monitor.name: pytest.approx(monitor.num_spikes / 3 / 0.01)}


def test_metrics_do_not_depend_on_the_batch_size():
    trainer = bl.Trainer(Classifier(), classify)
    whole, pieces = (trainer.evaluate(patterns(11), size, draws=2) for size in (11, 4))
    assert whole.metrics == pytest.approx(pieces.metrics, rel=1e-12)
    assert whole.rates == pytest.approx(pieces.rates, rel=1e-12)
    assert whole["loss"] != trainer.evaluate(patterns(11), draws=1)["loss"]


@pytest.mark.parametrize(
    ("scores", "selected"),
    [([(2, 0.9), (1, 0.1), (3, 1.0)], 2), ([(1, 0.5), (1, 0.6)], 2), ([(1, 0.5), (1, 0.5)], 1)],
)
def test_selection_is_by_loss_then_accuracy_then_age(scores, selected):
    scores = [Scores({"loss": loss, "accuracy": accuracy}, {}) for loss, accuracy in scores]
    history = History(Epoch(number, each, each, 0) for number, each in enumerate(scores, 1))
    assert history.selected.number == selected


def test_both_the_selected_and_the_final_weights_are_kept(tmp_path):
    model, (x, y) = nn.Linear(1, 1), line()
    history = bl.Trainer(model, squared_error, out=tmp_path).fit((x, y), (x, -y), epochs=3)
    assert history.selected.number == 1
    assert squared_error(model, x, -y).item() == pytest.approx(history[0].validation["loss"])
    for name, epoch in ("final", history[2]), ("selected", history[0]):
        bl.load_checkpoint(tmp_path / f"{name}.safetensors", model)
        assert squared_error(model, x, -y).item() == pytest.approx(epoch.validation["loss"])


@pytest.mark.parametrize(("weight", "state"), [("0", "silent"), ("5", "saturated")])
def test_unhealthy_rates_are_reported(weight, state):
    with pytest.warns(RuntimeWarning, match=f"'cells' is {state}"):
        healthy = 0.1 * b2.Hz, 200
        bl.Trainer(Classifier(weight), classify, healthy_rates=healthy).fit(patterns(4), epochs=1)


def test_a_loss_too_small_to_move_adam_is_reported():
    trainer = bl.Trainer(nn.Linear(1, 1), lambda *batch: 1e-18 * squared_error(*batch))
    with pytest.warns(RuntimeWarning, match="too small"):
        trainer.fit(line(), epochs=1)


def blow_up(loss):
    raise bl.DivergenceError("the integration blew up")


@pytest.mark.parametrize("spoil", [lambda loss: loss * torch.nan, lambda x: x * 1e21, blow_up])
def test_divergence_keeps_the_last_good_weights(tmp_path, spoil):
    model, seen = nn.Linear(1, 1), []

    def loss(*batch):
        seen.append(weights(model))
        return squared_error(*batch) if len(seen) < 4 else spoil(squared_error(*batch))

    with pytest.raises(bl.DivergenceError, match="epoch 2"):
        bl.Trainer(model, loss, out=tmp_path).fit(line(), epochs=3, batch_size=5)
    bl.load_checkpoint(tmp_path / "final.safetensors", saved := nn.Linear(1, 1))
    assert torch.equal(weights(model), seen[2]) and torch.equal(weights(saved), seen[2])


def test_a_blow_up_in_validation_cannot_pass_for_silence():
    cell = bl.load_equations("hodgkin_huxley").group(1, method="euler")
    net = b2.Network(cell, spikes := b2.SpikeMonitor(cell))
    model = bl.mirror(net, inputs=cell.I, train="g_Na", backend="torch")
    trainer = bl.Trainer(model, lambda m, x: m(x, duration=4 * b2.ms)[spikes].count)
    with pytest.raises(bl.DivergenceError, match=rf"'{cell.name}' blew up: '\w+' .* t = "):
        trainer.fit((torch.zeros(1, 1),), (torch.full((1, 1), 0.2),), epochs=1)
    with torch.no_grad():  # outside the trainer, NaN is passed on again
        assert not model(torch.full((1, 1), 0.2), duration=4 * b2.ms)[cell].v.isfinite().all()


def test_a_time_that_is_infinite_on_purpose_does_not_stop_validation():
    model = "dv/dt = (I - v)/ms : 1\nI : 1\ndue : second"
    cell = b2.NeuronGroup(1, model, threshold="t >= due", reset="due = inf*second")
    cell.I = 1
    model = bl.mirror(b2.Network(cell), train=cell.I, backend="torch")
    trainer = bl.Trainer(model, lambda m, x: m(duration=b2.ms)[cell].v)
    history = trainer.fit((torch.zeros(1, 1),), (torch.zeros(1, 1),), epochs=1)
    model.to_brian(net := b2.Network(cell))
    net.run(b2.ms)
    assert cell.due[0] == float("inf") * b2.second
    assert history[0].validation["loss"] == pytest.approx(cell.v[0], rel=1e-5)


def test_an_optimiser_may_hold_only_what_checkpoints_keep():
    model = Classifier()
    with pytest.raises(ValueError, match="2 of the optimiser's parameters are not the model's"):
        bl.Trainer(model.mirror, classify, torch.optim.Adam(model.parameters()))
    with pytest.raises(TypeError, match=r"as in Adam\(model.parameters"):
        bl.Trainer(model, classify, torch.optim.Adam)


def test_a_slip_in_the_first_epoch_leaves_the_folder_free(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, lambda *batch: 1 / 0, batch_size=2)
    assert fit(tmp_path)[1].selected.validation == fit()[1].selected.validation
    model = Classifier()
    other = bl.Trainer(model, classify, torch.optim.SGD(model.parameters()), out=tmp_path)
    with pytest.raises(ValueError, match="'Adam'.* not with .*'SGD'"):
        other.fit(patterns(11), epochs=3, batch_size=5, resume=True)


def test_a_run_resumes_exactly_from_before_any_write(tmp_path, monkeypatch):
    unbroken, history = fit(tmp_path / "unbroken", epochs=2)
    replace = Path.replace
    for fatal in range(5):
        allowed = iter(range(fatal))

        def dying(source, target, allowed=allowed):
            if next(allowed, None) is None:
                raise KeyboardInterrupt
            return replace(source, target)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Path, "replace", dying)
            fit(tmp_path / str(fatal), epochs=2)
        model, resumed = fit(tmp_path / str(fatal), epochs=2, resume=True)
        assert torch.equal(weights(model), weights(unbroken))
        assert [epoch.validation for epoch in resumed] == [epoch.validation for epoch in history]


def test_a_loss_without_a_gradient_is_named():
    trainer = bl.Trainer(nn.Linear(1, 1), lambda model, x, y: (model(x) > y).float())
    with pytest.raises(ValueError, match="the loss has no gradient"):
        trainer.fit(line(), epochs=np.int64(1), batch_size=np.int64(4))


def test_a_folder_with_a_run_is_not_overwritten(tmp_path):
    trainer = bl.Trainer(nn.Linear(1, 1), squared_error, out=tmp_path)
    trainer.fit(line(), epochs=1)
    with pytest.raises(FileExistsError, match="already holds a run"):
        trainer.fit(line(), epochs=1)
    with pytest.raises(ValueError, match="'batch_size': 64"):
        trainer.fit(line(), epochs=1, batch_size=3, resume=True)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ((torch.zeros(0, 1), torch.zeros(0, 1)), ValueError, "empty"),
        ((torch.zeros(3, 1), torch.zeros(2, 1)), ValueError, "different numbers"),
        (DataLoader(TensorDataset(*line())), TypeError, "DataLoader"),
        ([*line()], TypeError, "give a tuple"),
    ],
)
def test_bad_data_is_refused_before_training(data, error, message):
    trainer = bl.Trainer(model := nn.Linear(1, 1), squared_error)
    before = weights(model)
    for sets in (data, line()), (line(), data):
        with pytest.raises(error, match=message):
            trainer.fit(*sets, epochs=1)
    assert torch.equal(weights(model), before)


def test_two_processes_resume_a_run_and_give_the_weights_of_one(tmp_path):
    alone, history = fit()
    calls = iter(range(7))  # into the second epoch
    with pytest.raises(StopIteration):
        fit(tmp_path, lambda *batch: (next(calls), classify(*batch))[1])
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    interface = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [*launch, *loopback, __file__, tmp_path]
    subprocess.run(command, env=os.environ | interface, check=True, timeout=200)
    saved = bl.load_checkpoint(tmp_path / "selected.safetensors", together := Classifier())
    torch.testing.assert_close(weights(together), weights(alone), rtol=0, atol=1e-10)
    assert len(saved["history"]) == history.selected.number > 1
    scores = saved["history"][-1]["validation"]["metrics"]
    assert scores == pytest.approx(history.selected.validation.metrics)


if __name__ == "__main__":
    fit(sys.argv[1], resume=True)
