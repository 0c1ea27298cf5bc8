"""One stage of a run: resume or begin, train, and leave the model and the result."""

import torch

from ltc_scale.config.schema import Resolved
from ltc_scale.data.source import ImageSource, Taught
from ltc_scale.data.task import Task
from ltc_scale.distributed.launchers import Stopped, StopRequest
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.distributed.watchdog import Watchdog
from ltc_scale.method.scores import effective_classes
from ltc_scale.metrics import Sink
from ltc_scale.metrics.prometheus_metrics import Vitals
from ltc_scale.metrics.recorder import Recorder
from ltc_scale.metrics.sinks import open_sinks
from ltc_scale.runs.checkpoints import CheckpointCard, Checkpoints
from ltc_scale.runs.folder import RunFolder
from ltc_scale.training.assembly import Job, assemble
from ltc_scale.training.banner import banner, run_facts
from ltc_scale.training.earlier_model import allow_for_inherited, inherited_labels, taught_labels
from ltc_scale.training.evaluation import Evaluator
from ltc_scale.training.finish import finish
from ltc_scale.training.guards import GuardError
from ltc_scale.training.loop import Loop


def train_stage(
    config: Resolved, folder: RunFolder, *, task: Task, ranks: Ranks, watchdog: Watchdog, stop: StopRequest
) -> None:
    watchdog.allow(config.train.startup_timeout)
    checkpoints = Checkpoints(folder.checkpoints, config.train)
    newest = ranks.on_first(checkpoints.newest_whole)
    job = assemble(config, task, ranks, resuming=newest is not None, beat=watchdog.beat, stop=stop)
    state = job.start_from(newest)

    _take_over(job, state, folder, resuming=newest is not None)

    facts = run_facts(job, state.cursor)
    sinks: list[Sink] = []
    if ranks.is_first:
        print(banner(job, facts), flush=True)
        sinks = open_sinks(
            facts, config, folder, lambda: Vitals(watchdog.quiet_seconds, watchdog.allowance, checkpoints.saved_at)
        )
    layout, batches = job.source.layout, job.step.batches
    recorder = Recorder(sinks, layout.images.stop * batches, layout.rows * batches, facts.last_step)
    evaluator = Evaluator(job.source, dict(zip(task.domains, job.roles.scoring, strict=True)), ranks, watchdog.beat)
    loop, ending = Loop(job, state, checkpoints, recorder, evaluator, watchdog, stop), "failed"
    try:
        stop.catch_all()
        if state.cursor.progress < 1:
            loop.train()
        watchdog.allow(config.train.startup_timeout)
        ranks.together(checkpoints.wait)
        if state.cursor.progress < 1:
            ending = "stopped"
            raise Stopped(loop.signals, f"and saved at step {state.cursor.step:,}")
        finish(loop, facts, folder)
        ending = "finished"
    except GuardError as error:
        ending = error.ending
        raise
    finally:
        watchdog.allow(config.train.startup_timeout)
        checkpoints.writer.shutdown()
        for sink in sinks:
            sink.close(ending)
        if ending != "failed":
            ranks.gather(None)  # A launcher ends all ranks when one exits non-zero, so none leaves early.


def _take_over(job: Job, state: CheckpointCard, folder: RunFolder, *, resuming: bool) -> None:
    """What this stage learns from its checkpoint, from the frozen stage, and from the model that it starts from."""
    config, ranks, first = job.config, job.ranks, folder.first_stage
    job.draw_sources_by(state.source_shares)
    if not resuming:
        state.inherited = ranks.on_first(lambda: inherited_labels(config))
    ranks.together(lambda: allow_for_inherited(state.inherited, job.roles, job.task.target))
    if not (isinstance(job.source, ImageSource) and (frozen := ranks.on_first(first.result))):
        return
    state.health.expected_classes = effective_classes(torch.tensor(list(frozen.target_shares.values())))
    if until := round(config.train.teaching * job.plan.steps) * job.plan.global_batch:
        job.source.taught = Taught(ranks.on_first(lambda: taught_labels(first.model, job.roles.training[-1])), until)
