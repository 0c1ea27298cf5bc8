"""From the command line of `train` and `check` to a configuration, its task and the job's ranks."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import TYPE_CHECKING

from ltc_scale.config.automatic import refuse_contradictions
from ltc_scale.config.loading import load_config
from ltc_scale.config.schema import Config, TrainSettings
from ltc_scale.data.task import Task, open_manifest, open_task
from ltc_scale.distributed.launchers import find_place, follow_launchers
from ltc_scale.errors import UserError
from ltc_scale.host import lasting_objects
from ltc_scale.metrics.trackers import refuse_missing_trackers
from ltc_scale.runs.folder import RunFolder
from ltc_scale.text import distinct_name, safe_name

if TYPE_CHECKING:
    from ltc_scale.distributed.ranks import Ranks


@contextmanager
def start_job(arguments: argparse.Namespace) -> Iterator[tuple[Config, Task, "Ranks"]]:
    """One rank reports bad input at once, before anything heavy is loaded. Several meet first, to report it once."""
    follow_launchers()
    timeout = TrainSettings().startup_timeout
    read = cache(partial(_read_arguments, arguments))
    with suppress(UserError) if find_place().world > 1 else nullcontext():
        timeout = read()[0].train.startup_timeout
    with lasting_objects():
        import torch._dynamo  # noqa: F401 - the optimiser would load it later

        import ltc_scale.training.stages  # noqa: F401
        from ltc_scale.distributed.ranks import joined_ranks

    with joined_ranks(timeout) as ranks:
        yield *ranks.together(read), ranks


def _read_arguments(arguments: argparse.Namespace) -> tuple[Config, Task]:
    config = load_config(arguments.config, arguments.overrides)
    if arguments.target_number is not None and config.data.shards:
        config = _for_numbered_target(arguments, open_manifest(config.data.shards).domains)
    refuse_contradictions(config)
    refuse_missing_trackers(config.monitoring.trackers)
    task = open_task(config.data.shards, config.data.target, config.data.sources)
    if (
        (folder := config.run.dir)
        and folder.name.startswith(f"{safe_name(task.target)}-")
        and "run.dir" not in config._typed
    ):
        # `site 1` and `site.1` would share their default folder. The one that has it already keeps it.
        card, rest = RunFolder(folder).card(), folder.name.removeprefix(safe_name(task.target))
        if not (card and card.config.data.target == task.target):
            config.run.dir = folder.with_name(distinct_name(task.target, task.manifest.domains) + rest)
    return config, task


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
        config.run.dir /= distinct_name(domains[number], domains)
    return config
