"""The filter's data, and what other predictors make of it."""

import numpy as np
import torch
from scipy.linalg import toeplitz
from scipy.signal import lfilter
from torch import Tensor, nn

import brainlearn as bl
from brainlearn.recipes.hh.experiment import Examples, errors_of

SAMPLE_RATE, CUTOFF = 100.0, 5.0  # Hz of signal time
SAMPLES, AMPLITUDE = 50, 0.8
_NOISE, _IMPULSE_CHANCE = 0.2, 0.02


def low_pass(signals: np.ndarray) -> np.ndarray:
    """The first-order filter ``y += a*(x - y)``, from ``y = 0``."""
    a = 1 / (1 + SAMPLE_RATE / (2 * np.pi * CUTOFF))
    return lfilter([a], [1, a - 1], signals)


def square_waves(count: int, random: np.random.Generator, samples: int = SAMPLES) -> Examples:
    """Noisy 1-10 Hz waves ``(count, samples, 1)``, and the clean waves' low-pass."""
    frequency, phase = random.uniform(1, 10, (count, 1)), random.random((count, 1))
    cycles = frequency * np.arange(samples) / SAMPLE_RATE + phase
    clean = np.where(cycles % 1 < 0.5, AMPLITUDE, -AMPLITUDE)
    impulses = (random.random(clean.shape) < _IMPULSE_CHANCE) * random.uniform(-1, 1, clean.shape)
    noisy = np.clip(clean + random.normal(0, _NOISE, clean.shape) + impulses, -AMPLITUDE, AMPLITUDE)
    return torch.tensor(noisy[..., None]).float(), torch.tensor(low_pass(clean)).float()


def baselines(train: Examples, test: Examples, seed: int) -> dict[str, float]:
    """The test MAE of other predictors. Those that learn see the network's training set."""
    inputs, targets = test
    signals = inputs[..., 0].numpy()
    predictions = {
        "zero": np.zeros_like(signals),
        "the 5 Hz filter on the noisy input": low_pass(signals),
        "least-squares causal filter, 50 taps": lfilter(_best_taps(train), 1, signals),
        "GRU, 20 units": _trained_gru(train, seed)(inputs).detach().numpy(),
        "the 5 Hz filter on the input's sign": low_pass(AMPLITUDE * np.sign(signals)),
    }
    return {
        name: float(errors_of(torch.tensor(outputs), targets)["mae"])
        for name, outputs in predictions.items()
    }


def _best_taps(train: Examples) -> np.ndarray:
    inputs, targets = (part.double().numpy() for part in train)
    pasts = np.concatenate([np.tril(toeplitz(signal)) for signal in inputs[..., 0]])
    return np.linalg.lstsq(pasts, targets.ravel(), rcond=None)[0]


class _Gru(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.units, self.readout = nn.GRU(1, 20, batch_first=True), nn.Linear(20, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.readout(self.units(inputs)[0])[..., 0]


def _trained_gru(train: Examples, seed: int) -> nn.Module:
    """With the network's loss, for 1,200 updates on the full training set."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        gru = _Gru()
    bl.Trainer(
        gru,
        lambda gru, inputs, targets: errors_of(gru(inputs), targets),
        torch.optim.Adam(gru.parameters(), lr=0.01),
        schedule="cosine",
        seed=seed,
        progress=False,
    ).fit(train, epochs=50, batch_size=64)
    return gru
