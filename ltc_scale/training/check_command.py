"""Tell within two minutes whether a long job will work. Start it as you would start the job."""

import argparse
import os
import sys
import threading

from ltc_scale.errors import UserError
from ltc_scale.training import command
from ltc_scale.training.host import lasting_objects
from ltc_scale.training.launchers import find_place, follow_launchers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    command.add_arguments(parser)
    parser.usage = "%(prog)s CONFIG [key=value ...] [--target-number N] [--timeout SECONDS]"
    parser.add_argument("--timeout", type=int, default=110, metavar="SECONDS", help="give up after this (110)")


def run(arguments: argparse.Namespace) -> int:
    from ltc_scale.training.arguments import read_arguments

    follow_launchers()
    if arguments.config is None and arguments.overrides and "=" not in arguments.overrides[0]:
        arguments.config = arguments.overrides.pop(0)
    config, task = read_arguments(arguments)
    doing = "meeting the other ranks" if find_place().world > 1 else "starting"

    def give_up() -> None:
        print(
            f"Error: after {arguments.timeout} s, rank {find_place().rank} is still {doing}. Look into that, or raise "
            "--timeout if it is only slow.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)

    deadline = threading.Timer(arguments.timeout, give_up)
    deadline.daemon = True
    deadline.start()
    with lasting_objects():
        import torch.distributed as dist

        from ltc_scale.training.checks import Checks
        from ltc_scale.training.ranks import join_ranks

    ranks = join_ranks(config.train.startup_timeout)
    failed = []
    for name, check in Checks(config, task, ranks).in_order().items():
        doing = f"checking the {name}"
        try:
            verdict, found = "ok", ranks.together(check)
        except UserError as error:
            verdict, found = "FAILED", str(error)
            failed.append(name)
        if ranks.is_first:
            print(f"{verdict:8}{name:14}{found}", flush=True)
    deadline.cancel()
    dist.destroy_process_group()
    if failed:
        raise ranks.shared_error(f"The job would not work. Put right what failed above: {', '.join(failed)}.")
    if ranks.is_first:
        print("The job is ready to start.")
    return 0
