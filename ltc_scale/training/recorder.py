"""From the reports of single steps to the records that sinks receive."""

import time
from statistics import fmean

from ltc_scale.reporting.records import Record, Sink
from ltc_scale.training.evaluation import Scores
from ltc_scale.training.guards import Health
from ltc_scale.training.step import Report

WARM_UP_STEPS = 5
"""After each start these allocate, tune and compile, so the run's overall rate leaves them out."""


class Recorder:
    def __init__(self, sinks: list[Sink], images_per_step: int, views_per_step: int, last_step: int) -> None:
        self.sinks, self.last_step = sinks, last_step
        self.images_per_step, self.views_per_step = images_per_step, views_per_step
        self.window: list[Report] = []
        self.timed_steps, self.timed_seconds, self.steps_seen = 0, 0.0, 0

    @property
    def images_per_second(self) -> float | None:
        """Over all of this start."""
        return self.images_per_step * self.timed_steps / self.timed_seconds if self.timed_seconds else None

    def add(self, report: Report) -> None:
        self.window.append(report)
        self.steps_seen += 1
        if self.steps_seen == WARM_UP_STEPS + 2:
            self.timed_steps, self.timed_seconds = 0, 0.0
        if seconds := report.notes[0].step_seconds:
            self.timed_steps, self.timed_seconds = self.timed_steps + 1, self.timed_seconds + seconds

    def write(
        self, health: Health, progress: float, rate: float, checkpoint_time: float | None, scores: Scores | None
    ) -> None:
        """Send a record of the steps added since the last one."""
        window, self.window = self.window, []
        values: dict = {"accuracy": scores.accuracy, "target_score": scores.target_score} if scores else {}
        if taken := [report for report in window if not report.skipped]:
            losses = {name: fmean(report.losses[name] for report in taken) for name in taken[0].losses}
            values |= {name: fmean(report.observations[name] for report in taken) for name in taken[0].observations}
            values |= {"losses": losses, "loss": sum(losses.values())}
            values["gradient_norm"] = fmean(report.gradient_norm for report in taken)
        if timed := [report for report in window if report.notes[0].step_seconds]:
            values |= self._speed(timed)
        record = Record(
            step=window[-1].step,
            progress=progress,
            time=time.time(),
            learning_rate=rate,
            skipped_steps=health.skipped_steps,
            predicted_classes=health.predicted_classes,
            collapsed_steps=health.collapsed_in_a_row,
            checkpoint_time=checkpoint_time,
            **values,
        )
        for sink in self.sinks:
            sink.write(record)

    def write_scores_alone(self, health: Health, scores: Scores) -> None:
        """The last record, for a run that resumed with only its final evaluation left to do."""
        values: dict = {"accuracy": scores.accuracy, "target_score": scores.target_score, "time": time.time()}
        record = Record(step=self.last_step, progress=1, learning_rate=0, skipped_steps=health.skipped_steps, **values)
        for sink in self.sinks:
            sink.write(record)

    def _speed(self, reports: list[Report]) -> dict:
        def by_rank(field: str) -> list[float]:
            notes_by_rank = zip(*(report.notes for report in reports), strict=True)
            return [fmean(getattr(note, field) for note in notes) for notes in notes_by_rank]

        step_seconds, memory = by_rank("step_seconds"), by_rank("gpu_memory_bytes")
        return {
            "images_per_second": self.images_per_step / step_seconds[0],
            "mean_images_per_second": self.images_per_second,
            "views_per_second": self.views_per_step / step_seconds[0],
            "step_seconds": step_seconds[0],
            "data_wait_seconds": max(by_rank("data_wait_seconds")),
            "seconds_left": (self.last_step - reports[-1].step) * self.timed_seconds / self.timed_steps,
            "rank_step_seconds": step_seconds,
            "rank_own_seconds": by_rank("own_seconds"),
            "rank_gpu_memory_bytes": memory if any(memory) else None,
        }
