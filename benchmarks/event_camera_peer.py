"""The reference for examples/event_camera.py: snnTorch, with the same data, size and epochs.

    pip install snntorch
    python benchmarks/event_camera_peer.py DATA

The neurons have the example's time constants. The loss, batch size, schedule and choice of epoch
are also the example's, and the learning rate is not tuned.
"""

import json
import math
import sys
import time
from pathlib import Path

import snntorch
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import brainlearn as bl

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import event_camera as example


class Network(nn.Module):
    def __init__(self, filters):
        super().__init__()
        self.feeds = nn.ModuleList(
            nn.Conv2d(inputs, outputs, size, stride=2, padding=1, bias=False)
            for outputs, inputs, size, _ in example.kernels(filters)
        )
        self.cells = nn.ModuleList(
            snntorch.Synaptic(math.exp(-1 / 5), math.exp(-1 / 20), reset_mechanism="zero")
            for _ in self.feeds
        )
        self.vote = nn.Linear(2 * filters * example.SIDES[-1] ** 2, 10, bias=False)

    def forward(self, spikes):
        x = spikes.to_dense().float().unflatten(2, example.SENSOR[::-1])
        for feed, cells in zip(self.feeds, self.cells, strict=True):
            # One convolution for all steps, which is faster than one in each.
            drive = feed(x.flatten(0, 1)).unflatten(0, x.shape[:2])
            current = voltage = torch.zeros_like(drive[:, 0])
            record = []
            for step in drive.unbind(1):
                fired, current, voltage = cells(step, current, voltage)
                record.append(fired)
            x = torch.stack(record, 1)
        return self.vote(x.sum(1).flatten(1))


def loss(model, spikes, labels):
    scores = model(example.shifted(spikes) if model.training else spikes)
    entropy = cross_entropy(scores, labels, label_smoothing=0.1)
    return {"loss": entropy, "accuracy": scores.argmax(1) == labels}


def main():
    parser = example.arguments(__doc__)
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    args = parser.parse_args()
    train, validation, test = example.load(args.data)
    torch.manual_seed(args.seed)

    began = time.perf_counter()
    model = Network(args.hidden)
    optimiser = torch.optim.Adam(model.parameters(), lr=args.learning_rate)
    trainer = bl.Trainer(model, loss, optimiser, schedule="cosine", seed=args.seed)
    history = trainer.fit(train, validation, epochs=args.epochs, batch_size=example.BATCH)
    seconds = time.perf_counter() - began
    figures = {
        "validation_accuracy": history.selected.validation["accuracy"],
        "test_accuracy": trainer.evaluate(test, example.BATCH)["accuracy"],
        "train_seconds": round(seconds, 1),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
