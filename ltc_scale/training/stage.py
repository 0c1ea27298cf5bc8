"""One stage of a run: resume or begin, train, and leave the model and the result."""

import signal
from importlib.metadata import version
from statistics import fmean

from ltc_scale.config.schema import Resolved
from ltc_scale.data.task import Task
from ltc_scale.distributed.devices import device_name
from ltc_scale.distributed.launchers import StopRequest, exit_status
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.distributed.watchdog import Watchdog
from ltc_scale.errors import UserError
from ltc_scale.metrics import RunFacts, Sink
from ltc_scale.metrics.prometheus import PrometheusSink
from ltc_scale.metrics.prometheus_metrics import Vitals
from ltc_scale.metrics.recorder import Recorder
from ltc_scale.metrics.terminal import TerminalSink
from ltc_scale.runs.cards import Result
from ltc_scale.runs.checkpoints import CheckpointCard, Checkpoints, Cursor, restore
from ltc_scale.runs.folder import RunFolder
from ltc_scale.runs.history import HistorySink
from ltc_scale.training.assembly import Job, assemble
from ltc_scale.training.evaluation import Evaluator
from ltc_scale.training.guards import GuardError, compare_graphs
from ltc_scale.training.loop import Loop

SOURCE_MARGIN = 1
"""Points of accuracy on held-out source images that fine-tuning may lose before the frozen model is kept instead."""


def train_stage(
    config: Resolved, folder: RunFolder, *, task: Task, ranks: Ranks, watchdog: Watchdog, stop: StopRequest
) -> int:
    """Returns the exit status."""
    watchdog.allow(config.train.startup_timeout)
    checkpoints = Checkpoints(folder.checkpoints, config.train)
    newest = ranks.on_first(checkpoints.newest_whole)
    job = assemble(config, task, ranks, resuming=newest is not None, beat=watchdog.beat)
    state = ranks.on_first(lambda: restore(newest, job.tensors()) if newest else CheckpointCard())
    ranks.copy_from_first(job.tensors().values())
    if state.loss_scale:
        job.step.scaler.load_state_dict(state.loss_scale)

    facts = run_facts(job, state.cursor)
    sinks = _open_sinks(job, facts, folder, watchdog, checkpoints) if ranks.is_first else []
    layout = job.source.layout
    recorder = Recorder(sinks, layout.images.stop * ranks.world, layout.rows * ranks.world, facts.last_step)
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
        _finish(loop, facts, folder)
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


def _open_sinks(
    job: Job, facts: RunFacts, folder: RunFolder, watchdog: Watchdog, checkpoints: Checkpoints
) -> list[Sink]:
    print(banner(job, facts), flush=True)
    history = HistorySink(folder.metrics, facts.first_step)
    prometheus = PrometheusSink(
        facts, job.config.monitoring, lambda: Vitals(watchdog.quiet_seconds, watchdog.allowance, checkpoints.saved_at)
    )
    for record in folder.history():  # So that a resumed run shows its accuracy before it is scored again.
        prometheus.write(record)
    return [history, TerminalSink(facts), prometheus]


def _finish(loop: Loop, facts: RunFacts, folder: RunFolder) -> None:
    job, scores = loop.job, loop.scores or loop.evaluate()
    target, digests = job.task.target, compare_graphs(job.average.model.method, job.ranks)

    def save() -> None:
        history = folder.history()
        if not history or history[-1].step < facts.last_step:
            loop.recorder.write(loop.state.health, 1, 0, loop.checkpoints.saved_at, scores)
        result = Result(
            method=facts.method,
            target=target,
            seed=job.config.run.seed,
            uses_target_labels=job.source.layout.target_labels or job.roles.leaks,
            target_accuracy=scores.accuracy.get(target),
            target_images=scores.images[target],
            source_accuracy={domain: value for domain, value in scores.accuracy.items() if domain != target},
            target_score=scores.target_score,
            steps=facts.last_step,
            skipped_steps=loop.state.health.skipped_steps,
            resumed_from=facts.first_step,
            images_per_second=loop.recorder.images_per_second or (history[-1].images_per_second if history else None),
            device=device_name(job.ranks.device),
            ranks=facts.ranks,
            compiled=job.step.path.compiled,
            captured=job.step.path.captured,
            graph_nodes=facts.graph_nodes,
            graph_digests=digests,
            neighbour_weight=scores.observations.get("neighbour_weight"),
            own_class_share=history[-1].own_class_share if history else None,
            version=version("ltc-scale"),
            finetuned=job.config.train.finetune,
            agreement=scores.observations.get("agreement"),
            target_shares=dict(zip(job.task.classes, scores.target_shares, strict=True)),
        )
        try:
            if (frozen := folder.first_stage.result()) and (loss := _loss_on_sources(frozen, result)) > SOURCE_MARGIN:
                print(f"\nFine-tuning lost {loss:.1f} points on held-out source images, so the frozen model is kept.")
                return folder.take_first_stage(with_history=False)
            job.save_model(folder.model)
            return result.save(folder.path)
        except OSError as error:
            raise UserError(
                f"The model could not be written to {folder.path}: {error.strerror}. Make room, and run it again."
            ) from None

    job.ranks.on_first(save)


def _loss_on_sources(before: Result, after: Result) -> float:
    scored = before.source_accuracy.keys() & after.source_accuracy.keys()
    return fmean([before.source_accuracy[name] - after.source_accuracy[name] for name in scored] or [0])


def run_facts(job: Job, cursor: Cursor) -> RunFacts:
    classes = len(job.task.classes)
    return RunFacts(
        run_dir=str(job.config.run.dir),
        method=job.config.method.name,
        domains=job.task.domains,
        classes=classes,
        graph_nodes=job.learner.method.nodes,
        ranks=job.ranks.world,
        first_step=cursor.step,
        last_step=cursor.step + job.plan.steps_left(cursor),
    )


def banner(job: Job, facts: RunFacts) -> str:
    config, plan = job.config, job.plan
    graph = f", a graph of {facts.graph_nodes:,} nodes" if facts.graph_nodes else ""
    warning = " (TRAINS ON THE TARGET'S LABELS)" if job.source.layout.target_labels else ""
    start = (
        "frozen" if not config.train.finetune else "pretrained" if config.model.pretrained else "from a random start"
    )
    lines = {
        "task": f"{', '.join(job.task.sources)} → {job.task.target}; {facts.classes} classes",
        "method": f"{facts.method}{warning}{graph}",
        "backbone": f"{config.model.backbone} at {config.data.image_size} px, {start}",
        "ranks": f"{facts.ranks} on {device_name(job.ranks.device)}, in {job.learner.precision}",
        "step": ", ".join(name if on else f"not {name}" for name, on in job.step.path._asdict().items()),
        "batch": f"{plan.global_batch} images a domain ({config.train.batch_per_domain} on each rank)",
        "length": f"{facts.last_step:,} steps, {plan.steps * plan.global_batch / plan.largest_domain:.3g} epochs"
        + (f"; resuming after step {facts.first_step:,}" if facts.first_step else ""),
        "rate": f"{plan.learning_rate:.2g} at its peak, {config.train.schedule}",
        "folder": facts.run_dir,
    }
    notes = list(job.roles.notes)
    if config.data.image_size > (stored := job.task.manifest.shorter_side):
        notes.append(
            f"The shards hold images of at most {stored} px on their shorter side, so inputs of "
            f"{config.data.image_size} px show no more detail. Shard again with --shorter-side "
            f"{config.data.image_size}."
        )
    return "\n".join(f"{name:9}{text}" for name, text in [*lines.items(), *(("note", text) for text in notes)])
