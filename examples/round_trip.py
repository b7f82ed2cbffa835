"""Write a network in Brian2, train it in PyTorch, and get the same spikes back in Brian2."""

import brian2 as b2
import torch
from brian2 import Hz, ms

import brainlearn as bl
from brainlearn.datasets import load_mnist

b2.prefs.codegen.target = "numpy"  # nothing to compile while the network is built
b2.defaultclock.dt = 1 * ms
b2.seed(0)
torch.manual_seed(0)

pixels = b2.PoissonGroup(784, 0 * Hz, name="pixels")
cells = b2.NeuronGroup(
    10, "dv/dt = -v/(20*ms) : 1", threshold="v > 1", reset="v = 0", method="exact", name="cells"
)
synapses = b2.Synapses(pixels, cells, "w : 1", on_pre="v += w")
synapses.connect()
synapses.w = "0.02*rand()"
spikes = b2.SpikeMonitor(cells)
net = b2.Network(pixels, cells, synapses, spikes)

train, test = load_mnist()
rates, test_rates = (torch.tensor(digits.images) * (100 / 255) for digits in (train, test))  # Hz

model = bl.mirror(net, inputs=pixels.rates, train=[synapses.w])
optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
for x, y in zip(rates.split(50), torch.tensor(train.labels).split(50), strict=True):
    loss = torch.nn.functional.cross_entropy(model(x, duration=50 * ms)[spikes].count, y)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

model.to_brian(net)
report = bl.compare(model, net, test_rates, duration=50 * ms, simulators=["cpp_standalone"])
answers = report.results["cpp_standalone"][spikes].count.argmax(1).numpy()
print(report)
print(f"\nAccuracy in Brian2: {(answers == test.labels).mean():.1%}")
