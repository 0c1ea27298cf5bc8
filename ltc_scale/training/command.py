"""Train a classifier for the target domain. The same command again resumes the run."""

import argparse
import time

from ltc_scale.errors import UserError
from ltc_scale.training.launchers import find_place
from ltc_scale.training.signals import StopRequest

SECONDS_FOR_FIRST_RANK = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE_OR_PRESET", help="a JSON file, or a preset such as pacs_r18")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings; `ltc-scale config` lists them")
    parser.add_argument("--local_rank", "--local-rank", help="set by the deepspeed launcher")


def run(arguments: argparse.Namespace) -> int:
    from ltc_scale.config.automatic import resolve
    from ltc_scale.config.loading import load_config
    from ltc_scale.data.task import open_task

    stop = StopRequest()
    try:
        config = load_config(arguments.config, arguments.overrides)
        resolve(config, gpu=False)
        task = open_task(config.data.shards, config.data.target, config.data.sources)
    except UserError:
        # The first rank has as a rule found the same fault, and its exit makes the launcher end this rank unheard.
        time.sleep(SECONDS_FOR_FIRST_RANK if find_place().rank else 0)
        raise

    import torch.distributed as dist

    from ltc_scale.training.run import run_training

    status = run_training(config, task, stop)
    dist.destroy_process_group()
    return status
