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
    from brainlearn.comparison import Comparisons, Protocol, compare_runs

    for simulator in args.simulator or ():
        check_simulator(simulator)
    subject, reports = load_subject(args), Comparisons()
    if isinstance(subject, Protocol):
        runs = compare_runs(subject, args.simulator, args.trials)
    else:
        given = subject.model, subject.net, *subject.tensors
        runs = iter([bl.compare(*given, simulators=args.simulator, **subject.options)])
    for number, report in enumerate(runs, 1):
        print(f"\nRun {number}. " * (number > 1) + str(report), flush=True)
        reports.runs.append(report)
    if len(reports.runs) > 1:
        print(f"\n{reports.summary()}")
    if args.json:
        reports.to_json(args.json)
    if args.plot:
        reports.plot(args.plot)
    if isinstance(subject, Protocol) and subject.failure:
        raise subject.failure
    return 0 if reports.matches else 1
