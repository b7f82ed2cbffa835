"""From the command's options to a trained network. Each finished stage is kept, for --resume."""

import math
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from brian2 import Hz

import brainlearn as bl
from brainlearn.datasets import Digits
from brainlearn.dbn import DBN, Precision, default_rules, finetune, load_dbn, save_dbn, train_dbn
from brainlearn.recipes import runs

CONTRASTIVE, FINETUNED = "contrastive.safetensors", "finetuned.safetensors"
CLASSES = 10
# The default epochs suit this many digits. Fewer digits get more epochs, though fewer updates.
_FULL_SIZE = 55_000


def trained_network(args: Namespace, train: Digits) -> tuple[DBN, float]:
    """The network, and the seconds that its training took."""
    precision = None if args.bits is None else Precision(tuple(args.bits), args.rounding)
    if args.start_from is not None:
        dbn, seconds = _earlier_network(args, precision)
    else:
        epochs = args.epochs or default_epochs(len(train), precision)
        dbn, seconds = _stage(
            args.out / CONTRASTIVE, lambda: contrastive(args, train, precision, epochs)
        )
    if args.finetune:
        options = {"out": args.out / "finetuning", "seed": args.seed, "device": args.device}
        options |= {"epochs": args.finetune_epochs, "resume": args.resume}
        return _stage(
            args.out / FINETUNED,
            lambda: finetune(dbn, train.images, train.labels, **options),
            seconds,
        )
    return _stage(args.out / CONTRASTIVE, lambda: dbn, seconds)


def last_checkpoint(folder: Path) -> Path:
    return folder / (FINETUNED if runs.read_settings(folder).finetune else CONTRASTIVE)


def default_epochs(digits: int, precision: Precision | None = None) -> list[int]:
    factor = math.sqrt(min(_FULL_SIZE / digits, 100))
    return [max(1, round(rule.epochs * factor)) for rule in default_rules(precision)]


def contrastive(
    args: Namespace, train: Digits, precision: Precision | None, epochs: list[int]
) -> DBN:
    lower, top = (
        replace(rule, epochs=count, steps=args.cd_steps, persistent=args.persistent)
        for rule, count in zip(default_rules(precision), epochs, strict=True)
    )
    sizes = train.images.shape[1], *args.hidden, CLASSES
    weights = f", with {precision} weights ({precision.rounding})" if precision else ""
    print(f"Training {'-'.join(map(str, sizes))} on {len(train):,} digits{weights}", flush=True)

    def report(layer: int, errors: list[float]) -> None:
        print(f"RBM {layer}: error {errors[-1]:.3f} after epoch {len(errors)}", flush=True)

    return train_dbn(
        torch.as_tensor(train.images, device=args.device),
        train.labels,
        sizes,
        input_rate=args.input_rate * Hz,
        lower=lower,
        top=replace(top, conditional=0.0) if args.joint_only else top,
        precision=precision,
        seed=args.seed,
        report=report,
    )


def _earlier_network(args: Namespace, precision: Precision | None) -> tuple[DBN, float]:
    if runs.read_settings(args.start_from).recipe != args.recipe:
        raise ValueError(f"{args.start_from} holds no run of {args.recipe}")
    if args.epochs or args.persistent or args.joint_only or args.cd_steps > 1:
        raise ValueError("--start-from skips contrastive divergence: leave out the options for it")
    dbn, seconds = _load(last_checkpoint(args.start_from))
    if args.hidden not in ([*dbn.sizes[1:-1]], [500, 500]):
        raise ValueError(f"the hidden layers in {args.start_from} have sizes {dbn.sizes[1:-1]}")
    if precision is not None and precision.bits != dbn.bits:
        if precision.rounding != "post-hoc":
            raise ValueError(
                f"the weights in {args.start_from} are not {precision}: add --rounding post-hoc"
            )
        dbn = dbn.rounded(precision.bits)
    return replace(dbn, input_rate=args.input_rate * Hz), seconds


def _stage(path: Path, train: Callable[[], DBN], earlier: float = 0.0) -> tuple[DBN, float]:
    if path.exists():
        return _load(path)
    began = time.perf_counter()
    dbn = train()
    seconds = earlier + time.perf_counter() - began
    if runs.is_first_process():
        save_dbn(path, dbn, {"train_seconds": seconds})
    return dbn, seconds


def _load(path: Path) -> tuple[DBN, float]:
    return load_dbn(path), bl.load_checkpoint(path)["train_seconds"]
