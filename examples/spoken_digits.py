"""Recognise spoken digits with a recurrent network that learns its delays and time constants.

    python examples/spoken_digits.py DATA
    python examples/spoken_digits.py DATA --fixed    # the same network, training only its weights

The data are the Free Spoken Digit Dataset (Zohar Jackson and contributors, CC BY-SA 4.0), from
https://github.com/Jakobovski/free-spoken-digit-dataset. DATA holds its files DIGIT_SPEAKER_TAKE.wav
in any subfolder, or in recordings.tar.bz2. Takes 0-4 are its test set, and 5-9 serve to validate.
"""

import argparse
import json
import re
import shutil
import tempfile
import time
from pathlib import Path

import brian2 as b2
import numpy as np
import torch
from brian2 import Hz, ms
from scipy.io import wavfile
from scipy.signal import stft
from torch.nn.functional import cross_entropy

import brainlearn as bl

DT, STEPS = 10 * ms, 80
BANDS, RANGE_DB = 32, 45
LONGEST_DELAY = 200 * ms


def cochlea(path):
    """Spikes of shape (STEPS, BANDS), at a rate that follows each band's loudness."""
    sampling, sound = wavfile.read(path)
    hop = round(sampling * float(DT))
    frequencies, _, spectrum = stft(sound.astype(float), sampling, "hann", 3 * hop, 2 * hop)
    edges = 700 * np.expm1(np.linspace(np.log1p(80 / 700), np.log1p(3900 / 700), BANDS + 2))
    mel = np.array([np.interp(frequencies, edges[k : k + 3], [0, 1, 0]) for k in range(BANDS)])
    decibels = 10 * np.log10((mel * (1 + (frequencies / 500) ** 2)) @ abs(spectrum) ** 2 + 1e-12).T
    loudness = (1 + (decibels - decibels.max()) / RANGE_DB).clip(0)
    onset = max(np.argmax(loudness.max(1) > 0.5) - 5, 0)
    loudness = np.pad(loudness[onset:], ((0, STEPS), (0, 0)))[:STEPS]
    return np.diff(np.floor(0.5 + loudness.cumsum(0)), axis=0, prepend=0) > 0


def load(folder):
    """The training, validation and test sets, each as spikes and labels."""
    parts = [], [], []
    with tempfile.TemporaryDirectory() as unpacked:
        if (archive := folder / "recordings.tar.bz2").exists():
            shutil.unpack_archive(archive, unpacked, filter="data")
        for path in sorted(Path(unpacked if archive.exists() else folder).rglob("*.wav")):
            if name := re.fullmatch(r"(\d)_.+_(\d+)", path.stem):
                parts[max(2 - int(name[2]) // 5, 0)].append((cochlea(path), int(name[1])))
    if not all(parts):
        raise SystemExit(f"{folder} needs DIGIT_SPEAKER_TAKE.wav for takes 0-4, 5-9 and from 10")
    return [tuple(torch.tensor(np.array(x)) for x in zip(*part, strict=True)) for part in parts]


def build(hidden):
    b2.prefs.codegen.target = "numpy"  # nothing to compile while the network is built
    b2.defaultclock.dt = DT
    ear = b2.SpikeGeneratorGroup(BANDS, [], [] * ms, name="ear")
    lif = bl.load_equations("adaptive_lif")
    cells = lif.group(hidden, name="cells", per_neuron=["tau", "tau_theta"], tau_syn=10 * ms)
    digits = b2.NeuronGroup(10, "score : 1", name="digits")
    feed, loop = lif.synapses(ear, cells, name="feed"), lif.synapses(cells, cells, name="loop")
    vote = b2.Synapses(cells, digits, "w : 1", on_pre="score += w", name="vote")
    for synapses in feed, loop, vote:
        synapses.connect()
    feed.w, loop.w, vote.w = "60*pA*randn()", "15*pA*randn()", f"0.5*randn()/{hidden**0.5}"
    feed.delay = np.random.rand(len(feed)) * LONGEST_DELAY / 2
    spikes = b2.SpikeMonitor(cells, record=False, name="spikes")
    return b2.Network(ear, cells, digits, feed, loop, vote, spikes)


def loss(model, spikes, labels):
    out = model(spikes)
    scores = out["digits"].score
    entropy = cross_entropy(scores, labels, label_smoothing=0.1)
    penalty = bl.penalties.rate_range(out, "spikes", 2 * Hz, 30 * Hz)
    return {"loss": entropy + penalty, "accuracy": scores.argmax(1) == labels}


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--fixed", action="store_true", help="keep delays and time constants fixed")
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--simulator", default="cpp_standalone")
    args = parser.parse_args(argv)
    train, validation, (spikes, labels) = load(args.data)
    b2.seed(args.seed)

    began = time.perf_counter()
    net = build(args.hidden)
    trained = dict.fromkeys(["feed.w", "loop.w", "vote.w"])
    if not args.fixed:
        trained |= dict.fromkeys(["cells.tau", "cells.tau_theta"])
        trained["feed.delay"] = bl.Trainable(bounds=(0 * ms, LONGEST_DELAY))
    model = bl.mirror(net, inputs="ear", train=trained)
    trainer = bl.Trainer(model, loss, schedule="cosine", seed=args.seed)
    history = trainer.fit(train, validation, epochs=args.epochs, batch_size=32)
    seconds = time.perf_counter() - began

    model.to_brian(net)
    report = bl.compare(model, net, spikes, simulators=[args.simulator])
    scores = report.results[args.simulator]["digits"].score
    figures = {
        "validation_accuracy": history.selected.validation["accuracy"],
        "test_accuracy": float((scores.argmax(1) == labels).double().mean()),
        "spikes_compared": report.spikes_compared,
        "spike_mismatches": report.spike_mismatches,
        "train_seconds": round(seconds, 1),
    }
    print(model, json.dumps(figures), sep="\n")
    return figures


if __name__ == "__main__":
    main()
