"""The training loop that the recipes share."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from brainlearn.errors import DivergenceError
from brainlearn.host import on_host
from brainlearn.training import processes
from brainlearn.training.batches import Collate, Data, Examples
from brainlearn.training.checkpoints import load_checkpoint, save_checkpoint
from brainlearn.training.history import Epoch, History, Scores, Tally
from brainlearn.training.objective import Loss, Objective

SELECTED, FINAL = "selected.safetensors", "final.safetensors"
_TINY = 1e-10  # a hundredth of the term that keeps Adam from dividing by zero
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


class Trainer:
    """Train a mirror, or any module around mirrors, with validation and checkpoints.

    Parameters
    ----------
    model
        The module. Batches are moved to its device.
    loss
        ``loss(model, *batch)`` gives the loss, or a dict of metrics that includes ``"loss"``. Each
        is a mean over the batch, or has one value for each example.
    optimiser
        By default Adam, with a learning rate of 0.03. All its parameters must be the model's.
    out
        A folder for the checkpoints ``selected.safetensors`` and ``final.safetensors``.
    schedule
        ``"constant"``, ``"cosine"``, or a function from the fraction of the run that is done to a
        factor on the optimiser's learning rates.
    clip
        The largest norm of the gradient.
    seed
        Fixes the order of the examples, the mirrors' noise and torch's generator during training.
    healthy_rates
        In Hz. Outside this range a spike monitor's group is reported as silent or saturated.
    collate
        Makes a batch from a ``Dataset``'s examples, as in a ``DataLoader``. By default
        `brainlearn.encoders.collate`, which also takes sparse spikes.
    progress
        Whether to show the progress, with firing rates.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        optimiser: torch.optim.Optimizer | None = None,
        *,
        out: str | PathLike[str] | None = None,
        schedule: str | Callable[[float], float] = "constant",
        clip: float | None = None,
        seed: int = 0,
        healthy_rates: tuple[float, float] = (0.1, 200.0),
        collate: Collate | None = None,
        progress: bool = True,
    ) -> None:
        self._parameters = [each for each in model.parameters() if each.requires_grad]
        if not self._parameters:
            raise ValueError("the model has nothing to train: name something in mirror's train=")
        if not callable(schedule) and schedule not in _SCHEDULES:
            raise ValueError(f"schedule is a function or one of {[*_SCHEDULES]}, not {schedule!r}")
        if seed < 0 or (clip is not None and not clip > 0):
            raise ValueError(
                f"seed must not be negative, and clip must be positive: {seed}, {clip}"
            )
        self.model, self.out = model, None if out is None else Path(out)
        self.optimiser = optimiser or torch.optim.Adam(self._parameters, lr=0.03)
        _check_optimiser(self.optimiser, model)
        self._schedule = schedule if callable(schedule) else _SCHEDULES[schedule]
        self._clip, self._seed, self._collate = clip, seed, collate
        self._healthy = [float(rate) for rate in healthy_rates]
        self._objective = Objective(model, loss)
        self._rank, self._processes = processes.join(self._device)
        self._progress = progress and self._rank == 0

    @property
    def _device(self) -> torch.device:
        return self._parameters[0].device

    def fit(
        self,
        train: Data,
        validation: Data | None = None,
        *,
        epochs: int,
        batch_size: int = 64,
        validation_draws: int = 1,
        resume: bool = False,
    ) -> History:
        """Train, and leave the model with the weights of the history's ``selected`` epoch.

        Parameters
        ----------
        train, validation
            A tuple of tensors with one row for each example, or a ``Dataset``.
        batch_size
            Under ``torchrun``, the processes share each batch.
        validation_draws
            How many fixed draws of the noise validation averages over.
        resume
            Go on from the last epoch in ``out``, to the weights that an unbroken run would give.

        Raises
        ------
        DivergenceError
            If a loss or gradient is not finite. The model and ``final.safetensors`` then hold the
            weights from before that epoch.
        """
        _check_counts(epochs=epochs, batch_size=batch_size, validation_draws=validation_draws)
        examples = self._examples(train)
        held_out = None if validation is None else self._examples(validation)
        rates = [group["lr"] for group in self.optimiser.param_groups]
        plan = {
            "examples": len(examples),
            "epochs": epochs,
            "batch_size": batch_size,
            "seed": self._seed,
            "optimiser": type(self.optimiser).__name__,
        }
        history, selected = self._start(plan, resume)
        objective: nn.Module = self._objective
        if self._processes > 1:
            objective = DistributedDataParallel(objective, find_unused_parameters=True)
        for number in range(len(history) + 1, epochs + 1):
            began, last_good = time.perf_counter(), deepcopy(self.model.state_dict())
            try:
                trained = self._train(objective, examples, batch_size, number, epochs, rates)
                scores = None
                if held_out is not None:
                    scores = self._evaluate(held_out, batch_size, validation_draws)
                    _check_finite("validation loss", scores["loss"])
            except DivergenceError as error:
                self.model.load_state_dict(last_good)
                kept = f"the model and {self.out / FINAL}" if self.out else "the model"
                raise DivergenceError(
                    f"training stopped in epoch {number}, and the weights from before it are in "
                    f"{kept}: {error}"
                ) from None
            finally:
                self._set_learning_rates(rates, 1)
            history.append(Epoch(number, trained, scores, time.perf_counter() - began))
            if history.selected is history[-1]:
                selected = deepcopy(self.model.state_dict())
            self._save(plan, history)
            self._report(history[-1])
        self.model.load_state_dict(selected)
        return history

    def evaluate(self, data: Data, batch_size: int = 64, draws: int = 1) -> Scores:
        """Score the model on fixed draws of the noise, which do not depend on the batch size."""
        _check_counts(batch_size=batch_size, draws=draws)
        return self._evaluate(self._examples(data), batch_size, draws)

    def _examples(self, data: Data) -> Examples:
        return Examples(data, self._collate, self._device)

    def _evaluate(self, examples: Examples, batch_size: int, draws: int) -> Scores:
        tally = Tally()
        for draw in range(draws):
            with torch.no_grad(), self._pass(draw, training=False) as random:
                seeds = random.bit_generator.random_raw(len(examples))
                for share, _ in self._shares(torch.arange(len(examples), device="cpu"), batch_size):
                    if len(share):
                        metrics = self._objective(examples.batch(share), seeds[share.numpy()])
                        tally.add(len(share), metrics, self._objective.rates)
        return tally.total()

    @contextmanager
    def _pass(self, number: int, training: bool) -> Iterator[np.random.Generator]:
        """Make a pass over the data depend on its number alone, and not on what ran before it."""
        random = np.random.default_rng([self._seed, training, number])
        was_training = self.model.training
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            torch.manual_seed(int(random.integers(2**62)) + self._rank)
            try:
                self.model.train(training)
                yield random
            finally:
                self.model.train(was_training)

    def _shares(self, order: Tensor, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """This process's share of each batch, and the batch."""
        for batch in order.split(int(batch_size)):
            yield batch.tensor_split(self._processes)[self._rank], batch

    def _train(
        self,
        objective: nn.Module,
        examples: Examples,
        batch_size: int,
        epoch: int,
        epochs: int,
        rates: list[float],
    ) -> Scores:
        steps, tally = math.ceil(len(examples) / batch_size), Tally()
        hidden = None if self._progress else True  # None shows the bar on a terminal only
        bar = tqdm(desc=f"epoch {epoch}/{epochs}", total=steps, leave=False, disable=hidden)
        with bar, self._pass(epoch, training=True) as random:
            seeds = random.bit_generator.random_raw(len(examples))
            order = torch.from_numpy(random.permutation(len(examples)))
            for step, (share, batch) in enumerate(self._shares(order, batch_size)):
                self._set_learning_rates(rates, self._schedule((epoch - 1 + step / steps) / epochs))
                # A process with no share still has to take part in the sum of gradients.
                rows = share if len(share) else batch[:1]
                metrics = objective(examples.batch(rows), seeds[rows.numpy()])
                self._step(metrics["loss"], len(share) * self._processes / len(batch))
                latest = tally.add(len(share), metrics, self._objective.rates)
                bar.set_postfix_str(str(latest), refresh=False)
                bar.update()
        return tally.total()

    def _step(self, loss: Tensor, weight: float) -> None:
        _check_finite("loss", float(loss.detach()))
        if not loss.requires_grad:
            raise ValueError(
                "the loss has no gradient. It must follow from the model's results in torch, "
                "without argmax, comparisons, detach or NumPy on the way."
            )
        self.optimiser.zero_grad()
        (loss * weight).backward()
        # In the parameters' own dtype, the norm overflows before Adam's squares would.
        gradients = [each.grad for each in self._parameters if each.grad is not None]
        norm = float(torch.stack([each.square().sum() for each in gradients]).sum().sqrt())
        _check_finite("gradient's norm", norm)
        if 0 < abs(float(loss.detach())) < _TINY and norm < _TINY:
            warnings.warn(
                "the loss is too small to move an optimiser such as Adam. Tensors hold SI values, "
                "so divide errors by their usual size before squaring them.",
                RuntimeWarning,
                stacklevel=4,
            )
        if self._clip is not None and norm > self._clip:
            for gradient in gradients:
                gradient.mul_(self._clip / norm)
        with on_host():  # or torch 2.11 counts its steps on the default device
            self.optimiser.step()

    def _set_learning_rates(self, rates: list[float], factor: float) -> None:
        for group, rate in zip(self.optimiser.param_groups, rates, strict=True):
            group["lr"] = rate * factor

    def _start(self, plan: dict[str, Any], resume: bool) -> tuple[History, dict[str, Any]]:
        """The history so far and its selected weights. Only the first process touches the disk."""
        if resume and self.out is None:
            raise ValueError("resume=True needs the trainer's out= folder")
        saved = processes.on_first(lambda: self._open(plan, resume))
        if saved is None:
            return History(), {}
        self.model.load_state_dict(saved["final"])
        self.optimiser.load_state_dict(saved["optimiser"])
        return History(map(Epoch.from_dict, saved["history"])), saved["selected"]

    def _open(self, plan: dict[str, Any], resume: bool) -> dict[str, Any] | None:
        if self.out is None:
            return None
        if not resume and _holds_an_epoch(self.out):
            raise FileExistsError(f"{self.out} already holds a run: resume it, or use a new folder")
        if not (resume and (self.out / FINAL).exists()):
            self.out.mkdir(parents=True, exist_ok=True)
            self._save(plan, History())
            return None
        saved = load_checkpoint(self.out / FINAL)
        if saved.get("plan") != plan:
            raise ValueError(f"{self.out} holds a run with {saved.get('plan')}, not with {plan}")
        for part, name in ("selected", SELECTED if saved["history"] else FINAL), ("final", FINAL):
            load_checkpoint(self.out / name, self.model)
            saved[part] = deepcopy(self.model.state_dict())
        return saved

    def _save(self, plan: dict[str, Any], history: History) -> None:
        if self.out is None or self._rank:
            return
        extra = {"plan": plan, "history": [asdict(epoch) for epoch in history]}
        # In this order, a kill between the two files only makes the epoch run again.
        if history and history.selected is history[-1]:
            save_checkpoint(self.out / SELECTED, self.model, extra)
        optimiser = {"optimiser": self.optimiser.state_dict()}
        save_checkpoint(self.out / FINAL, self.model, extra | optimiser)

    def _report(self, epoch: Epoch) -> None:
        if self._progress:
            print(epoch, flush=True)
        for name, rate in epoch.train.rates.items():
            if self._rank == 0 and not self._healthy[0] <= rate <= self._healthy[1]:
                state = "silent" if rate < self._healthy[0] else "saturated"
                warnings.warn(
                    f"the group at '{name}' is {state}: {rate:.3g} Hz in epoch {epoch.number}. "
                    "Rescale its input weights, as model.calibrate does, or add a rate penalty.",
                    RuntimeWarning,
                    stacklevel=3,
                )


def _holds_an_epoch(out: Path) -> bool:
    """A run that failed in its first epoch leaves nothing to lose."""
    if (out / SELECTED).exists():
        return True
    return (out / FINAL).exists() and load_checkpoint(out / FINAL).get("history") != []


def _check_optimiser(optimiser: Any, model: nn.Module) -> None:
    if isinstance(optimiser, type):
        raise TypeError(f"give an optimiser, as in {optimiser.__name__}(model.parameters(), ...)")
    held = {each for group in optimiser.param_groups for each in group["params"]}
    if strangers := held - set(model.parameters()):
        raise ValueError(
            f"{len(strangers)} of the optimiser's parameters are not the model's, so no checkpoint "
            "would keep them. Put the mirror and your other layers in one torch.nn.Module, and "
            "make the optimiser from that."
        )


def _check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}")


def _check_finite(what: str, value: float) -> None:
    if not math.isfinite(value):
        raise DivergenceError(f"the {what} is {value}. Try a lower learning rate.")
