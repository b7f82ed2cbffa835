"""What a training run measured."""

from collections import Counter
from dataclasses import dataclass

from torch import Tensor

from brainlearn.training import processes


@dataclass(frozen=True)
class Scores:
    """Means over a set of examples: of each metric, and of each spike monitor's rate in Hz."""

    metrics: dict[str, float]
    rates: dict[str, float]

    def __getitem__(self, metric: str) -> float:
        return self.metrics[metric]

    def __str__(self) -> str:
        metrics = [f"{name} {value:.4g}" for name, value in self.metrics.items()]
        return ", ".join(metrics + [f"{name} {rate:.1f} Hz" for name, rate in self.rates.items()])


class Tally:
    """Sums of metrics and rates, weighted by the number of examples."""

    def __init__(self) -> None:
        self._sums: Counter[tuple[str, str]] = Counter()

    def add(self, count: int, metrics: dict[str, Tensor], rates: dict[str, float]) -> Scores:
        scores = Scores({name: float(value.detach()) for name, value in metrics.items()}, rates)
        for part, values in vars(scores).items():
            self._sums.update({(part, name): count * value for name, value in values.items()})
        self._sums["examples", ""] += count
        return scores

    def total(self) -> Scores:
        """The means over all processes."""
        sums: Counter[tuple[str, str]] = Counter()
        for each in processes.gather(self._sums):
            sums.update(each)
        count, scores = sums.pop(("examples", "")), Scores({}, {})
        for (part, name), value in sums.items():
            getattr(scores, part)[name] = value / count
        return scores


@dataclass(frozen=True)
class Epoch:
    """One pass over the training set. They are numbered from 1."""

    number: int
    train: Scores
    validation: Scores | None
    seconds: float

    @classmethod
    def from_dict(cls, fields: dict) -> "Epoch":
        validation = fields["validation"] and Scores(**fields["validation"])
        return cls(fields["number"], Scores(**fields["train"]), validation, fields["seconds"])

    def __str__(self) -> str:
        if self.validation is None:
            return f"epoch {self.number}: {self.train} ({self.seconds:.1f} s)"
        return (
            f"epoch {self.number}: training loss {self.train['loss']:.4g}; "
            f"validation {self.validation} ({self.seconds:.1f} s)"
        )


class History(list[Epoch]):
    """A run's epochs, in order."""

    @property
    def selected(self) -> Epoch:
        """The epoch with the lowest validation loss, then the highest accuracy, then the earliest.

        Without validation, it is the last.
        """

        def rank(epoch: Epoch) -> tuple[float, ...]:
            if (scores := epoch.validation) is None:
                return (-epoch.number,)
            return scores["loss"], -scores.metrics.get("accuracy", 0), epoch.number

        return min(self, key=rank)

    @property
    def seconds(self) -> float:
        """The time spent on training and validation, before a resumption as well."""
        return sum(epoch.seconds for epoch in self)
