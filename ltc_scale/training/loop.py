"""The training loop: the same on a CPU and a GPU, on one rank and on many."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction

import torch

from ltc_scale.distributed.launchers import StopRequest
from ltc_scale.distributed.watchdog import Watchdog
from ltc_scale.metrics.recorder import WARM_UP_STEPS, Notes, Recorder, Report, Scores, StepClock
from ltc_scale.runs.checkpoints import CheckpointCard, Checkpoints
from ltc_scale.training.assembly import Job
from ltc_scale.training.evaluation import Evaluator
from ltc_scale.training.guards import check_step, compare_graphs


@dataclass
class Loop:
    job: Job
    state: CheckpointCard
    checkpoints: Checkpoints
    recorder: Recorder
    evaluator: Evaluator
    watchdog: Watchdog
    stop: StopRequest
    signals: set[int] = field(default_factory=set)
    """The requests to stop that have reached all ranks."""
    checkpoint_wanted: bool = False
    scores: Scores | None = None

    def train(self) -> None:
        """Until the run ends or a signal stops it."""
        job, cursor = self.job, self.state.cursor
        job.step.prepare()
        accumulate = job.config.train.accumulate
        clock, first_step = StepClock(job.learner.backbone, job.ranks.on_gpu, accumulate), cursor.step
        previous, batches = None, clock.timed(job.batches(cursor))
        while (batch := next(batches, None)) is not None:
            job.seed_step(cursor.step)
            for _ in range(accumulate - 1):
                job.step.accumulate(batch, float(cursor.progress))
                self.watchdog.beat()
                batch = next(batches)
            rate_factor = job.plan.rate_factor(cursor.progress)
            current = job.step(cursor.step + 1, batch, float(cursor.progress), rate_factor, self._notes(clock))
            # Reports are read a step late, so the device always has work queued.
            if previous:
                self._log(self._read_report(previous))
            job.plan.advance(cursor)
            job.average.update(cursor.step)
            previous = current
            if self._pause_due():
                report, previous = self._read_report(current), None
                shares = self.state.source_shares
                with clock.paused():
                    self._pause(report)
                if self.signals:
                    return
                if self.state.source_shares != shares:  # The batches that were read ahead are of the old shares.
                    batches = clock.timed(job.batches(cursor))
            settings, warm = job.config.train, cursor.step - first_step >= WARM_UP_STEPS
            self.watchdog.allow(settings.startup_timeout if job.step.path.compiled and not warm else settings.timeout)

    def evaluate(self) -> Scores:
        cursor = self.state.cursor
        limit = None if cursor.progress == 1 else self.job.config.train.evaluation_images
        self.scores = self.evaluator(self.job.average.current(cursor.step), cursor.step, limit)
        return self.scores

    def _pause_due(self) -> bool:
        """Every rank decides alike: from the cursor, and from reports, which all ranks share."""
        cursor = self.state.cursor
        compare = self.job.ranks.world > 1 and cursor.step % self.job.config.train.compare_every == 0
        plan = self.job.plan
        return compare or self._checkpoint_due() or plan.evaluation_due(cursor) or plan.new_shares_due(cursor)

    def _checkpoint_due(self) -> bool:
        cursor = self.state.cursor
        asked = bool(self.signals) or self.checkpoint_wanted
        return asked or cursor.progress == 1 or self.checkpoints.due_by_step(cursor.step)

    def _pause(self, report: Report) -> None:
        job, cursor = self.job, self.state.cursor
        # Before every checkpoint too, so that a graph in dispute is never saved.
        compare_graphs(job.learner.method, job.ranks)
        is_last = cursor.progress == 1
        if job.plan.new_shares_due(cursor) and not is_last:
            shares = job.learner.method.source_shares()
            self.state.source_shares = job.ranks.gather([] if shares is None else shares.tolist())[0]
            job.draw_sources_by(self.state.source_shares)
        if not is_last:
            self._log(report, self.evaluate() if job.plan.evaluation_due(cursor) else None)
        if self._checkpoint_due():
            self._save()
        if is_last:  # This evaluation is long, so the training is made safe first.
            self._log(report, self.evaluate())
        self.checkpoint_wanted = False

    def _save(self) -> None:
        tensors = self.job.tensors()
        if self.job.ranks.is_first:
            self.state.loss_scale = self.job.step.scaler.state_dict()
            self.checkpoints.save(self.state, tensors)

    def _notes(self, clock: StepClock) -> Notes:
        ranks = self.job.ranks
        self.checkpoints.raise_if_failed()
        return Notes(
            stop_signal=self.stop.signal,
            wants_checkpoint=ranks.is_first and self.checkpoints.due_by_time(),
            step_seconds=clock.step_seconds,
            data_wait_seconds=clock.data_wait_seconds,
            own_seconds=clock.own_seconds,
            gpu_memory_bytes=torch.cuda.max_memory_reserved() if ranks.on_gpu else 0,
        )

    def _read_report(self, pending: Callable[[], Report]) -> Report:
        report = pending()
        self.signals |= {int(notes.stop_signal) for notes in report.notes} - {0}
        self.checkpoint_wanted |= bool(report.notes[0].wants_checkpoint)
        self.recorder.add(report)
        progress = float(self.state.cursor.progress)
        check_step(self.state.health, report, self.job.config.train, progress, self.job.plan.steps)
        return report

    def _log(self, report: Report, scores: Scores | None = None) -> None:
        plan, progress = self.job.plan, self.state.cursor.progress
        if scores or report.step == 1 or report.step % plan.settings.log_every == 0:
            rate = plan.learning_rate * plan.rate_factor(progress - Fraction(1, plan.steps))
            self.recorder.write(self.state.health, float(progress), rate, self.checkpoints.saved_at, scores)
