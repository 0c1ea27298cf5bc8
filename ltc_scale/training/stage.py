"""One stage of a run: resume or begin, train, and leave the model and the result."""

import signal

from ltc_scale.config.schema import Resolved
from ltc_scale.data.task import Task
from ltc_scale.distributed.launchers import StopRequest, exit_status
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.distributed.watchdog import Watchdog
from ltc_scale.metrics import Sink
from ltc_scale.metrics.prometheus_metrics import Vitals
from ltc_scale.metrics.recorder import Recorder
from ltc_scale.metrics.sinks import open_sinks
from ltc_scale.runs.checkpoints import Checkpoints
from ltc_scale.runs.folder import RunFolder
from ltc_scale.training.assembly import assemble
from ltc_scale.training.banner import banner, run_facts
from ltc_scale.training.evaluation import Evaluator
from ltc_scale.training.finish import finish
from ltc_scale.training.guards import GuardError
from ltc_scale.training.loop import Loop


def train_stage(
    config: Resolved, folder: RunFolder, *, task: Task, ranks: Ranks, watchdog: Watchdog, stop: StopRequest
) -> int:
    """Returns the exit status."""
    watchdog.allow(config.train.startup_timeout)
    checkpoints = Checkpoints(folder.checkpoints, config.train)
    newest = ranks.on_first(checkpoints.newest_whole)
    job = assemble(config, task, ranks, resuming=newest is not None, beat=watchdog.beat)
    state = job.start_from(newest)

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
            if ranks.is_first:
                names = ", ".join(signal.Signals(number).name for number in sorted(loop.signals))
                print(f"\nStopped by {names} and saved at step {state.cursor.step:,}. The same command resumes.")
            return exit_status(loop.signals)
        finish(loop, facts, folder)
        ending = "finished"
        return 0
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
