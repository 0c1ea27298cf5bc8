"""A run from start to end: claim its folder, resume or begin, train, and leave the model and the result."""

import signal
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch.distributed as dist

from ltc_scale.config.automatic import resolve
from ltc_scale.config.schema import Config
from ltc_scale.data.task import Task
from ltc_scale.errors import UserError
from ltc_scale.inference.folder import ModelCard, save_model
from ltc_scale.reporting.history import HistorySink, read_history
from ltc_scale.reporting.prometheus import PrometheusSink
from ltc_scale.reporting.prometheus_metrics import Vitals
from ltc_scale.reporting.records import RunFacts, Sink
from ltc_scale.reporting.result import Result
from ltc_scale.reporting.terminal import TerminalSink
from ltc_scale.storage import DamagedError
from ltc_scale.training import run_folder
from ltc_scale.training.assembly import Job, assemble
from ltc_scale.training.banner import banner, device_name, run_facts
from ltc_scale.training.checkpoints import CheckpointCard, Checkpoints, restore
from ltc_scale.training.evaluation import Evaluator
from ltc_scale.training.guards import GuardError, compare_graphs
from ltc_scale.training.loop import Loop
from ltc_scale.training.ranks import Ranks, join_ranks
from ltc_scale.training.recorder import Recorder
from ltc_scale.training.signals import StopRequest, exit_status
from ltc_scale.training.staging import discard_damaged_copy, stage
from ltc_scale.training.watchdog import Watchdog


def run_training(config: Config, task: Task, stop: StopRequest) -> int:
    """Returns the exit status."""
    ranks = join_ranks(config.train.startup_timeout)
    config = ranks.together(lambda: resolve(config, ranks.on_gpu))
    assert config.run.dir is not None and config.data.shards is not None
    folder, config.data.shards, config.data.sources = config.run.dir, config.data.shards.absolute(), task.sources
    card = run_folder.RunCard(data_checksum=task.manifest.checksum(), config=config)
    with ExitStack() as stack:
        ranks.together(lambda: stack.callback(run_folder.claim(folder, card).release) if ranks.is_first else None)
        if ranks.on_first(lambda: _already_finished(folder)):
            return 0
        watchdog = Watchdog(folder / run_folder.ROLL_CALL, ranks, config.train.startup_timeout)
        stack.callback(watchdog.close)
        try:
            return _train(config, task, ranks, folder, watchdog, stop)
        except GuardError as error:
            raise ranks.shared_error(str(error)) from None
        except DamagedError as error:
            raise discard_damaged_copy(error, task, config.data.stage) from None
        except RuntimeError as error:
            if ranks.world == 1 or not (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
                raise
            watchdog.end_job()


def _already_finished(folder: Path) -> bool:
    if not ((folder / Result.FILE).exists() and (folder / run_folder.MODEL / ModelCard.FILE).exists()):
        return False
    result = Result.load(folder)
    result.model_copy(update={"resumed_from": result.steps}).save(folder)
    print(f"{folder} is already finished, after {result.steps:,} steps. {result.summary()}")
    return True


def _train(config: Config, task: Task, ranks: Ranks, folder: Path, watchdog: Watchdog, stop: StopRequest) -> int:
    if scratch := config.data.stage:
        task = ranks.together(partial(stage, task, scratch))
        watchdog.beat()
    checkpoints = Checkpoints(folder / run_folder.CHECKPOINTS, config.train)
    newest = ranks.on_first(checkpoints.newest_whole)
    job = assemble(config, task, ranks, resuming=newest is not None)
    state = ranks.on_first(lambda: restore(newest, job.tensors()) if newest else CheckpointCard())
    ranks.copy_from_first(job.tensors().values())
    if state.loss_scale:
        job.step.scaler.load_state_dict(state.loss_scale)

    facts = run_facts(job, state.cursor)
    sinks = _open_sinks(job, facts, folder, watchdog, checkpoints) if ranks.is_first else []
    orders = job.orders
    recorder = Recorder(sinks, orders.image_count * ranks.world, orders.view_count * ranks.world, facts.last_step)
    evaluator = Evaluator(
        job.loader, orders, dict(zip(task.domains, job.roles.scoring, strict=True)), ranks, watchdog.beat
    )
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


def _open_sinks(job: Job, facts: RunFacts, folder: Path, watchdog: Watchdog, checkpoints: Checkpoints) -> list[Sink]:
    print(banner(job, facts), flush=True)
    history = HistorySink(folder / run_folder.METRICS, facts.first_step)
    prometheus = PrometheusSink(
        facts, job.config.monitoring, lambda: Vitals(watchdog.quiet_seconds, watchdog.allowance, checkpoints.saved_at)
    )
    for record in read_history(history.path):  # So that a resumed run shows its accuracy before it is scored again.
        prometheus.write(record)
    return [history, TerminalSink(facts), prometheus]


def _finish(loop: Loop, facts: RunFacts, folder: Path) -> None:
    job, scores = loop.job, loop.scores or loop.evaluate()
    model, target = job.average.model, job.task.target
    digests = compare_graphs(model.method, job.ranks)

    def save() -> None:
        history = list(read_history(folder / run_folder.METRICS))
        if not history or history[-1].step < facts.last_step:
            loop.recorder.write_scores_alone(loop.state.health, scores)
        result = Result(
            method=facts.method,
            target=target,
            seed=job.config.run.seed,
            uses_target_labels=facts.method == "oracle",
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
            neighbour_weight=scores.target_neighbour_weight,
            own_class_share=history[-1].own_class_share if history else None,
        )
        try:
            save_model(folder / run_folder.MODEL, job.model_card(), model.backbone, model.method.head)
            result.save(folder)
        except OSError as error:
            raise UserError(
                f"The model could not be written to {folder}: {error.strerror}. Make room, and run the command again."
            ) from None
        print(f"\n{result.summary()} The model is in {folder / run_folder.MODEL}.", flush=True)

    job.ranks.on_first(save)
