"""The commands that start a job, check one, or prepare for one."""

import argparse
import os
import threading
from contextlib import ExitStack
from pathlib import Path

from ltc_scale.cli.output import add_overwrite
from ltc_scale.distributed.launchers import StopRequest, find_place
from ltc_scale.errors import SharedError, UserError, note


def train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE_OR_PRESET", help="a JSON file, or a preset such as pacs_r18")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings; `ltc-scale config` lists them")
    parser.add_argument(
        "--target-number", type=int, metavar="N", help="for job arrays: the target is the shards' Nth domain, from 0"
    )
    parser.add_argument("--local_rank", "--local-rank", help="set by the deepspeed launcher")


def train(arguments: argparse.Namespace) -> int:
    """Train a classifier for the target domain. The same command again resumes the run."""
    stop = StopRequest()
    from ltc_scale.cli.job import start_job

    with start_job(arguments) as job:
        from ltc_scale.training.stages import run_training

        return run_training(*job, stop)


def check_arguments(parser: argparse.ArgumentParser) -> None:
    train_arguments(parser)
    parser.usage = "%(prog)s CONFIG [key=value ...] [--target-number N] [--timeout SECONDS]"
    parser.add_argument("--timeout", type=int, default=110, metavar="SECONDS", help="give up after this (110)")


def check(arguments: argparse.Namespace) -> int:
    """Tell within two minutes whether a long job will work. Start it as you would start the job."""
    from ltc_scale.cli.job import start_job

    if arguments.config is None and arguments.overrides and "=" not in arguments.overrides[0]:
        arguments.config = arguments.overrides.pop(0)
    doing = "meeting the other ranks" if find_place().world > 1 else "starting"

    def give_up() -> None:
        note(
            f"Error: after {arguments.timeout} s, rank {find_place().rank} is still {doing}. Look into that, or raise "
            "--timeout if it is only slow."
        )
        os._exit(1)

    deadline = threading.Timer(arguments.timeout, give_up)
    deadline.daemon = True
    deadline.start()
    with ExitStack() as stack:
        stack.callback(deadline.cancel)
        config, task, ranks = stack.enter_context(start_job(arguments))
        from ltc_scale.training.checks import Checks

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
        if failed:
            raise SharedError(f"The job would not work. Put right what failed above: {', '.join(failed)}.")
        if ranks.is_first:
            print("The job is ready to start.")
    return 0


def weights_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backbone", metavar="BACKBONE", help="a value of model.backbone, such as resnet101")
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="where the file goes; the nodes must see it")
    add_overwrite(parser)


def weights(arguments: argparse.Namespace) -> int:
    """Fetch a backbone's pretrained weights to a file, for nodes that have no network."""
    import shlex

    from ltc_scale.backbones.build import fetch_weights

    path = fetch_weights(arguments.backbone, arguments.folder, arguments.overwrite)
    print(f"Train with: {shlex.quote(f'model.pretrained={path.absolute()}')}")
    return 0
