"""Classify digits from an event camera by two spiking convolutions, and score them in Brian2.

    python examples/event_camera.py DATA

The data are N-MNIST (Orchard, Jayawant, Cohen and Thakor 2015, CC BY-SA 4.0), from
https://www.garrickorchard.com/datasets/n-mnist. DATA holds its unpacked folders Train and Test, or
train.npz and test.npz with the arrays x, y, p, t_us, labels and offsets, where recording k is the
slice offsets[k]:offsets[k + 1]. A fifth of the training recordings is kept for validation.
"""

import argparse
import json
import time
from pathlib import Path

import brian2 as b2
import numpy as np
import torch
from brian2 import Hz, ms, pA
from torch.nn.functional import cross_entropy

import brainlearn as bl

SENSOR = (34, 34, 2)
SIDES = (16, 8)  # of the two layers' images
DT, DURATION = 1 * ms, 300 * ms
BATCH, SHIFT = 16, 1


def read_recordings(folder, part):
    """Pairs of a recording, as Tonic would give it, and its label."""
    if (packed := folder / f"{part}.npz").exists():
        with np.load(packed) as data:
            events = np.rec.fromarrays([data[k] for k in ("x", "y", "p", "t_us")], names="x,y,p,t")
            return list(zip(np.split(events, data["offsets"][1:-1]), data["labels"], strict=True))
    paths = sorted((folder / part.title()).glob("[0-9]/*.bin"), key=lambda path: path.name)
    if not paths:
        raise SystemExit(f"{folder} holds neither {packed.name} nor {part.title()}/DIGIT/*.bin")
    return [(read_events(path), path.parent.name) for path in paths]


def read_events(path):
    """Five bytes an event: x, y, then a bit for the polarity and 23 for the microseconds."""
    x, y, high, middle, low = np.fromfile(path, np.uint8).reshape(-1, 5).T.astype(np.int32)
    microseconds = (high & 127) << 16 | middle << 8 | low
    return np.rec.fromarrays([x, y, high >> 7, microseconds], names="x,y,p,t")


def load(folder):
    """The training, validation and test sets. The camera's three movements end by 300 ms."""
    train, test = (
        [
            (bl.encoders.events([events], SENSOR, DURATION, DT, crop=True), int(label))
            for events, label in read_recordings(folder, part)
        ]
        for part in ("train", "test")
    )
    kept = len(train) * 4 // 5
    return train[:kept], train[kept:], test


def kernels(filters):
    """The shape of each layer's. All have a stride of 2 and a padding of 1."""
    return [(filters, 2, 5, 5), (2 * filters, filters, 3, 3)]


def build(filters):
    """The network, and the weights to train."""
    b2.prefs.codegen.target = "numpy"  # nothing to compile while the network is built
    b2.defaultclock.dt = DT
    layer = b2.SpikeGeneratorGroup(int(np.prod(SENSOR)), [], [] * ms, name="camera")
    net, lif, weights = b2.Network(layer), bl.load_equations("current_lif"), []
    shape = SENSOR[::-1]
    for kernel, side in zip(kernels(filters), SIDES, strict=True):
        cells = lif.group(kernel[0] * side**2, name=f"cells_{side}")
        zeros = np.zeros(kernel) * pA  # these are left to calibrate
        feed = bl.conv2d(layer, cells, shape, zeros, stride=2, padding=1, on_pre="I_syn += w")
        net.add(cells, feed, b2.SpikeMonitor(cells, record=False))
        weights.append(feed.w)
        layer, shape = cells, (kernel[0], side, side)
    digits = b2.NeuronGroup(10, "score : 1", name="digits")
    vote = b2.Synapses(layer, digits, "w : 1", on_pre="score += w", name="vote")
    vote.connect()
    vote.w = f"0.3*randn()/{len(layer) ** 0.5}"
    net.add(digits, vote)
    return net, [*weights, vote.w]


def shifted(spikes):
    """Each recording moved by a few pixels, round the edges. That makes more of the few."""
    trial, step, neuron = spikes.coalesce().indices()
    side, moves = SENSOR[0], torch.randint(-SHIFT, SHIFT + 1, (2, len(spikes)))[:, trial]
    y, x = (neuron // side + moves[0]) % side, (neuron + moves[1]) % side
    places = torch.stack([trial, step, (neuron // side**2 * side + y) * side + x])
    return torch.sparse_coo_tensor(places, torch.ones(len(x)), spikes.shape, check_invariants=False)


def loss(model, spikes, labels):
    scores = model(shifted(spikes) if model.training else spikes)["digits"].score
    entropy = cross_entropy(scores, labels, label_smoothing=0.1)
    return {"loss": entropy, "accuracy": scores.argmax(1) == labels}


def arguments(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--hidden", type=int, default=8, help="the filters of the first layer")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    return parser


def main(argv=None):
    parser = arguments(__doc__)
    parser.add_argument("--simulator", default="cpp_standalone")
    args = parser.parse_args(argv)
    train, validation, test = load(args.data)
    b2.seed(args.seed)
    torch.manual_seed(args.seed)

    began = time.perf_counter()
    net, weights = build(args.hidden)
    model = bl.mirror(net, inputs="camera", train=weights)
    model.calibrate(bl.encoders.collate(train[:BATCH])[0], rate=2 * Hz)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
    trainer = bl.Trainer(model, loss, optimiser, schedule="cosine", seed=args.seed)
    history = trainer.fit(train, validation, epochs=args.epochs, batch_size=BATCH)
    seconds = time.perf_counter() - began

    model.to_brian(net)
    spikes, labels = bl.encoders.collate(test)
    report = bl.compare(model, net, spikes, simulators=[args.simulator])
    scores = report.results[args.simulator]["digits"].score
    figures = {
        "validation_accuracy": history.selected.validation["accuracy"],
        "test_accuracy": float((scores.argmax(1) == labels).double().mean()),
        "spikes_compared": report.spikes_compared,
        "spike_mismatches": report.spike_mismatches,
        "train_seconds": round(seconds, 1),
    }
    print(json.dumps(figures))
    return figures


if __name__ == "__main__":
    main()
