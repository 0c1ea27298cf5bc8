"""A run from start to end: its folder, and whether it adapts on frozen features, fine-tunes, or does both."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import cast

import torch.distributed as dist

from ltc_scale.config.automatic import resolve
from ltc_scale.config.loading import KEYS
from ltc_scale.config.schema import MAY_CHANGE, Config, Resolved, TrainSettings
from ltc_scale.data.target_labels import with_target_labels
from ltc_scale.data.task import Task
from ltc_scale.data.traits import SMALL_SIDE, has_small_images, survives_mirroring
from ltc_scale.distributed.launchers import Stopped, StopRequest
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.distributed.staging import discard_damaged_copy, stage
from ltc_scale.distributed.watchdog import Watchdog
from ltc_scale.errors import UserError
from ltc_scale.runs.cards import FIRST_RELEASE, Result, RunCard
from ltc_scale.runs.folder import RunFolder
from ltc_scale.storage import DamagedError
from ltc_scale.training.earlier_model import with_settings_of_start
from ltc_scale.training.guards import GuardError
from ltc_scale.training.stage import train_stage

POOR_AGREEMENT = 0.8
"""Frozen features do not fit a target on which the classifier and the graph agree less than this."""
FEWEST_IMAGES_PER_CLASS = 50
"""With fewer labelled images, a small network stays behind even ill-fitting features."""
TEACHING = 0.5
SPOILT = {"collapsed": "collapsed to a few classes", "non_finite": "met numbers that are not finite"}


def run_training(given: Config, task: Task, ranks: Ranks, stop: StopRequest) -> int:
    """Returns the exit status."""
    try:
        _run_stages(given, task, ranks, stop)
    except Stopped as stopped:
        ranks.on_first(partial(print, f"\n{stopped}", flush=True))
        return stopped.status
    return 0


def _run_stages(given: Config, task: Task, ranks: Ranks, stop: StopRequest) -> None:
    assert given.run.dir is not None
    folder = RunFolder(given.run.dir)
    first = folder.first_stage
    with ExitStack() as stack:
        ranks.together(lambda: ranks.is_first and stack.enter_context(folder.lock()))
        earlier = ranks.on_first(folder.earlier_run)
        filled, task = ranks.together(partial(filled_in, given, task, earlier))
        small = filled.train.finetune is not True and ranks.on_first(lambda: has_small_images(task))
        config = _resolved(filled, task, ranks, small)
        ranks.on_first(lambda: folder.record(RunCard.of(given, config, task)))
        if ranks.on_first(lambda: _already_finished(folder)):
            return
        watchdog = stack.enter_context(closing(Watchdog(folder.roll_call, ranks, config.train.startup_timeout)))
        stack.enter_context(_naming_faults(task, config, watchdog))
        staged = ranks.together(partial(stage, task, config.data.stage)) if config.data.stage else task
        train = partial(train_stage, task=staged, ranks=ranks, watchdog=watchdog, stop=stop)

        def train_first_stage(frozen: Resolved) -> None:
            if not ranks.on_first(first.result):
                ranks.on_first(lambda: first.record(RunCard.of(given, frozen, task)))
                train(frozen, first)
            stop.release()
            if signals := set(ranks.gather(stop.signal)) - {0}:
                raise Stopped(signals, "after the frozen stage")

        # The second case is a run that was killed as it took over its first stage's files.
        if filled.train.finetune == "auto" or ranks.on_first(lambda: not config.train.finetune and first.path.exists()):
            train_first_stage(config)
            misfit = ranks.on_first(lambda: _misfit(first, small))
            if not (filled.train.finetune == "auto" and (ranks.on_gpu or (misfit and _has_enough_labels(task)))):
                ranks.on_first(lambda: folder.take_first_stage(with_history=True))
                ranks.on_first(lambda: _announce(folder))
                return
            config = _fine_tuning(given, config, task, ranks, small, teach=not misfit)
            reason = f"{misfit}, so fine-tuning follows" if misfit else "Fine-tuning follows"
            ranks.on_first(lambda: print(f"\n{reason}. The model so far is in {first.model}.\n", flush=True))
            ranks.on_first(lambda: folder.record(RunCard.of(given, config, task)))
        elif config.train.finetune and config.train.teaching:
            train_first_stage(_teacher(config, ranks.on_gpu))
        try:
            train(config, folder)
        except GuardError as error:
            if error.ending not in SPOILT or given.train.finetune != "auto" or not ranks.on_first(first.result):
                raise
            ranks.on_first(partial(print, f"\nFine-tuning {SPOILT[error.ending]}, so the frozen model is kept."))
            ranks.on_first(lambda: folder.take_first_stage(with_history=False))
        ranks.on_first(lambda: _announce(folder))


def filled_in(given: Config, task: Task, earlier: RunCard | None) -> tuple[Config, Task]:
    """With the user's target labels, and with what the run has settled on or the model that it starts from implies."""
    if earlier and earlier.begun_with == FIRST_RELEASE:
        task = task.as_first_released()
    task = with_target_labels(task, given.data.target_labels)
    return earlier.fill_in(given) if earlier else with_settings_of_start(given), task


def _resolved(filled: Config, task: Task, ranks: Ranks, small_images: bool = False) -> Resolved:
    config = ranks.together(lambda: resolve(filled, ranks.on_gpu, small_images=small_images))
    if filled.data.mirror == "auto" and config.data.mirror and config.train.finetune:
        config.data.mirror = ranks.on_first(lambda: survives_mirroring(task))
    return config


def _fine_tuning(
    given: Config, frozen: Resolved, task: Task, ranks: Ranks, small_images: bool, teach: bool
) -> Resolved:
    """A CPU turns to a smaller network, unless the backbone was named. Features that fit poorly do not teach."""
    config = given.model_copy(deep=True)
    config.train.finetune = True
    if ranks.on_gpu:
        config.model.backbone = frozen.model.backbone
        config.train.teaching = TEACHING if teach and config.train.teaching == "auto" else config.train.teaching
    elif small_images and config.model.backbone == config.data.image_size == "auto":
        config.data.image_size = SMALL_SIDE
    return _resolved(config, task, ranks)


def _teacher(tuning: Resolved, gpu: bool) -> Resolved:
    """The same backbone and size. The lengths and rates that were given are fine-tuning's."""
    config = cast(Config, tuning.model_copy(deep=True))
    shared = {name: value for name, value in tuning.train if MAY_CHANGE in KEYS[f"train.{name}"].metadata}
    config.train = TrainSettings(finetune=False).model_copy(update=shared | {"evaluations": 1})
    config.data.source_images = "auto"
    return resolve(config, gpu)


@contextmanager
def _naming_faults(task: Task, config: Resolved, watchdog: Watchdog) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        raise discard_damaged_copy(error, task, config.data.stage) from None
    except dist.DistError:
        watchdog.end_job()


def _already_finished(folder: RunFolder) -> bool:
    """A finished run whose model has gone makes it again from its last checkpoint, and never trains anew over
    itself."""
    result, has_model = folder.result(), folder.has_model()
    if result and has_model:
        result.model_copy(update={"resumed_from": result.steps}).save(folder.path)
        print(f"{folder.path} is already finished, after {result.steps:,} steps. {result.summary()}")
    elif (result or has_model) and not (any(folder.checkpoints.glob("step-*")) or folder.is_taking_first_stage()):
        missing = folder.model if result else folder.path / Result.FILE
        raise UserError(
            f"{folder.path} holds a finished run, without {missing} or a checkpoint to make it from. Put that back, or "
            "give another run.dir to train anew."
        )
    return bool(result and has_model)


def _misfit(first: RunFolder, small_images: bool) -> str:
    """Why the frozen features fit the target poorly; empty if they fit. It uses no target label."""
    if small_images:
        return "Images this small suit a frozen backbone poorly"
    if (result := first.result()) and result.agreement is not None and result.agreement < POOR_AGREEMENT:
        return f"The frozen features fit this target poorly (agreement {result.agreement:.2f})"
    return ""


def _has_enough_labels(task: Task) -> bool:
    labelled = sum(task.manifest.splits[name]["train"].labelled for name in task.sources)
    return labelled >= FEWEST_IMAGES_PER_CLASS * len(task.classes)


def _announce(folder: RunFolder) -> None:
    result = folder.result()
    assert result is not None
    print(f"\n{result.describe_shares()}\n{result.summary()} The model is in {folder.model}.", flush=True)
