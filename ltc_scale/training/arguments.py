"""From the command line of `train` and `check` to a configuration and its task, before anything heavy is loaded."""

import argparse
import time

from ltc_scale.config.automatic import resolve
from ltc_scale.config.loading import folder_name, load_config
from ltc_scale.config.schema import Config
from ltc_scale.data.task import Task, open_manifest, open_task
from ltc_scale.errors import ReportedError, UserError
from ltc_scale.training.launchers import find_place

SECONDS_FOR_FIRST_RANK = 5


def read_arguments(arguments: argparse.Namespace) -> tuple[Config, Task]:
    try:
        config = load_config(arguments.config, arguments.overrides)
        if arguments.target_number is not None and config.data.shards:
            domains = open_manifest(config.data.shards).domains
            config = _for_numbered_target(arguments, domains)
        resolve(config, gpu=False)
        return config, open_task(config.data.shards, config.data.target, config.data.sources)
    except UserError as error:
        # The first rank has as a rule found the same fault, and its exit makes the launcher end this rank unheard.
        place = find_place()
        time.sleep(SECONDS_FOR_FIRST_RANK if place.rank else 0)
        if place.local_rank:  # The ranks of a node see the same files, so one speaks for them.
            raise ReportedError(str(error)) from None
        raise


def _for_numbered_target(arguments: argparse.Namespace, domains: list[str]) -> Config:
    number = arguments.target_number
    if not 0 <= number < len(domains):
        raise UserError(f"There is no target number {number}. The shards' domains are 0 to {len(domains) - 1}.")
    if any(override.startswith("data.target=") for override in arguments.overrides):
        raise UserError("The target is given both by its number, as in a job array, and by data.target. Drop one.")
    overrides = [*arguments.overrides, f"data.target={domains[number]}"]
    config = load_config(arguments.config, overrides)
    # The default folder is named for the target already. One that is given would be the same for all targets.
    if config.run.dir and config.run.dir != load_config(arguments.config, [*overrides, "run.dir=null"]).run.dir:
        config.run.dir /= folder_name(domains[number])
    return config
