"""Classify digits from an event camera, and score the trained network in Brian2.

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
from brian2 import Hz, ms
from torch.nn.functional import cross_entropy

import brainlearn as bl

SENSOR = (34, 34, 2)
DT, DURATION = 1 * ms, 300 * ms
BATCH = 32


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


def build(hidden):
    b2.prefs.codegen.target = "numpy"  # nothing to compile while the network is built
    b2.defaultclock.dt = DT
    camera = b2.SpikeGeneratorGroup(int(np.prod(SENSOR)), [], [] * ms, name="camera")
    lif = bl.load_equations("current_lif")
    cells = lif.group(hidden, name="cells")
    digits = b2.NeuronGroup(10, "score : 1", name="digits")
    feed = lif.synapses(camera, cells, name="feed")
    vote = b2.Synapses(cells, digits, "w : 1", on_pre="score += w", name="vote")
    feed.connect()
    vote.connect()
    vote.w = f"0.3*randn()/{hidden**0.5}"  # those of feed are left to calibrate
    spikes = b2.SpikeMonitor(cells, record=False, name="spikes")
    return b2.Network(camera, cells, digits, feed, vote, spikes)


def loss(model, spikes, labels):
    scores = model(spikes)["digits"].score
    entropy = cross_entropy(scores, labels, label_smoothing=0.1)
    return {"loss": entropy, "accuracy": scores.argmax(1) == labels}


def arguments(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--hidden", type=int, default=128)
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
    net = build(args.hidden)
    model = bl.mirror(net, inputs="camera", train=["feed.w", "vote.w"])
    model.calibrate(bl.encoders.collate(train[:BATCH])[0], rate=5 * Hz)
    trainer = bl.Trainer(model, loss, schedule="cosine", seed=args.seed)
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
