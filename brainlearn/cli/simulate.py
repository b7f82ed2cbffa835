"""``brainlearn simulate``: run a network in Brian2, and sum up its activity."""

import json
from argparse import ArgumentParser, Namespace

from brainlearn.cli.subject import SIMULATOR_HELP, add_shared_arguments, load_subject, output_file


def add_arguments(parser: ArgumentParser) -> None:
    add_shared_arguments(parser)
    add = parser.add_argument
    add("--simulator", metavar="NAME", help=SIMULATOR_HELP)
    add("--out", type=output_file, metavar="FILE", help="save spikes, records and values as .npz")


def run(args: Namespace) -> int:
    from brainlearn.brian import check_simulator
    from brainlearn.comparison import Protocol, measure_activity, simulate_runs

    if args.simulator:
        check_simulator(args.simulator)
    if isinstance(subject := load_subject(args), Protocol):
        activity = simulate_runs(subject, args.simulator, args.trials)
    else:
        activity = measure_activity(
            subject.net, subject.model, subject.tensors, args.simulator, **subject.options
        )
    print(activity)
    if args.json:
        args.json.write_text(json.dumps(activity.to_dict(), indent=2) + "\n", encoding="utf-8")
    if args.plot:
        activity.plot(args.plot)
    if args.out:
        activity.save(args.out)
    if isinstance(subject, Protocol) and subject.failure:
        raise subject.failure
    return 0
