"""Train a classifier for the target domain. The same command again resumes the run."""

import argparse

from ltc_scale.training.host import lasting_objects
from ltc_scale.training.launchers import follow_launchers
from ltc_scale.training.signals import StopRequest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE_OR_PRESET", help="a JSON file, or a preset such as pacs_r18")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings; `ltc-scale config` lists them")
    parser.add_argument(
        "--target-number", type=int, metavar="N", help="for job arrays: the target is the shards' Nth domain, from 0"
    )
    parser.add_argument("--local_rank", "--local-rank", help="set by the deepspeed launcher")


def run(arguments: argparse.Namespace) -> int:
    stop = StopRequest()
    follow_launchers()

    from ltc_scale.training.arguments import read_arguments

    config, task = read_arguments(arguments)
    with lasting_objects():
        import torch._dynamo  # noqa: F401 - the optimiser would load it later
        import torch.distributed as dist

        from ltc_scale.training.run import run_training

    status = run_training(config, task, stop)
    dist.destroy_process_group()
    return status
