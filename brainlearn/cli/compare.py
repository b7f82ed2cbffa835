"""``brainlearn compare``: run a network in PyTorch and in Brian2. A mismatch exits with 1."""

from argparse import ArgumentParser, Namespace

import brainlearn as bl
from brainlearn.cli.subject import SIMULATOR_HELP, add_shared_arguments, load_subject


def add_arguments(parser: ArgumentParser) -> None:
    add_shared_arguments(parser)
    parser.add_argument(
        "--simulator",
        "--simulators",
        action="extend",
        type=lambda text: text.split(","),
        metavar="NAME",
        help=f"{SIMULATOR_HELP}; repeat it, or use commas, for several",
    )


def run(args: Namespace) -> int:
    from brainlearn.brian import check_simulator

    simulators = args.simulator or ["cpp_standalone"]
    for simulator in simulators:
        check_simulator(simulator)
    subject = load_subject(args)
    model = subject.model
    if model is None:
        model = bl.mirror(subject.net, namespace=subject.options["namespace"])
    report = bl.compare(
        model, subject.net, *subject.tensors, simulators=simulators, **subject.options
    )
    print(report)
    if args.json:
        report.to_json(args.json)
    if args.plot:
        report.plot(args.plot)
    return 0 if report.matches else 1
