"""What the recipes ``hh-filter`` and ``hh-fuzzy`` are made of. They share one network."""

from argparse import ArgumentParser, Namespace


def add_budget(parser: ArgumentParser, *, epochs: int, train: int, test: int) -> None:
    for option, default, meaning in (
        ("--epochs", epochs, "passes over the training examples"),
        ("--train-examples", train, "how many examples to train on"),
        ("--test-examples", test, "how many to score in Brian2"),
        ("--seed", 0, "for the data, the initial values and the order of examples"),
    ):
        help_text = f"{meaning} (default: %(default)s)"
        parser.add_argument(option, type=int, default=default, metavar="N", help=help_text)


def check_budget(args: Namespace) -> None:
    if args.data is not None:
        raise ValueError(f"{args.recipe} generates its own data, so it takes no --data")
    for name, least in ("epochs", 1), ("train_examples", 1), ("test_examples", 1), ("seed", 0):
        if (value := getattr(args, name)) < least:
            raise ValueError(f"--{name.replace('_', '-')} must be at least {least}, not {value}")
