"""From the reports and times of single steps to the records that sinks receive."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ltc_scale.metrics import Sink
from ltc_scale.runs.checkpoints import Health
from ltc_scale.runs.history import OBSERVATION_FIELDS, Record

WARM_UP_STEPS = 5
"""After each start these allocate, tune and compile, so the run's overall rate leaves them out."""
Item = TypeVar("Item")


class Notes(NamedTuple):
    """What a rank's host tells all ranks with each step. Times are those of its previous step."""

    stop_signal: float = 0
    wants_checkpoint: float = 0
    step_seconds: float = 0
    data_wait_seconds: float = 0
    own_seconds: float = 0
    gpu_memory_bytes: float = 0


class Report(NamedTuple):
    """What came of a step. It is the same on every rank."""

    step: int
    losses: dict[str, float]
    observations: dict[str, float]
    predicted: Tensor
    """[K], how many target images went to each class."""
    notes: list[Notes]
    """By rank."""
    gradient_norm: float
    skipped: bool
    overflowed: bool = False
    """It was skipped because the fp16 loss scale had grown too large, which is routine."""


class Scores(NamedTuple):
    accuracy: dict[str, float]
    """In percent, for each domain that has labels to score on."""
    images: dict[str, int]
    """Those that the accuracy is of; for a domain with no labels, all."""
    target_score: float
    """Needs no labels."""
    observations: dict[str, float]
    """The method's own, of the target."""
    target_shares: list[float]
    """Of the target's images, by the class that they were given."""


def _finite(observations: dict[str, float]) -> dict[str, float]:
    """JSON has no other numbers."""
    return {name: value for name, value in observations.items() if math.isfinite(value)}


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
        """Send a record of the steps added since the last one. A run may resume with none left, only to be scored."""
        window, self.window = self.window, []
        values: dict = {}
        if scores:
            values = {"accuracy": scores.accuracy, "scored_images": scores.images, "target_score": scores.target_score}
            values["target_observations"] = _finite(scores.observations) or None
        if taken := [report for report in window if not report.skipped]:
            losses = {name: fmean(report.losses[name] for report in taken) for name in taken[0].losses}
            sums = {name: sum(report.observations[name] for report in taken) for name in taken[0].observations}
            observed = _finite({name: total / len(taken) for name, total in sums.items()})
            values |= {name: observed.pop(name, None) for name in OBSERVATION_FIELDS}
            values["observations"] = observed or None
            values |= {"losses": losses, "loss": sum(losses.values())}
            values["gradient_norm"] = fmean(report.gradient_norm for report in taken)
        if timed := [report for report in window if report.notes[0].step_seconds]:
            values |= self._speed(timed)
        record = Record(
            step=window[-1].step if window else self.last_step,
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


class StepClock:
    """All ranks' steps take equally long, since they wait for each other. A straggler shows in `own_seconds`: its
    wait for data and its backbone's forward pass, which involve no other rank."""

    def __init__(self, backbone: nn.Module, on_gpu: bool, batches_per_step: int = 1) -> None:
        self.batches_per_step = batches_per_step
        self.step_seconds = self.data_wait_seconds = self.forward_seconds = 0.0
        self.on_gpu, self.paused_seconds = on_gpu, 0.0
        self.marks: deque = deque(maxlen=8)
        backbone.register_forward_pre_hook(lambda *_: self._mark())
        backbone.register_forward_hook(lambda *_: self._mark())

    @property
    def own_seconds(self) -> float:
        while len(self.marks) >= 2 and (not self.on_gpu or self.marks[1].query()):
            start, end = self.marks.popleft(), self.marks.popleft()
            self.forward_seconds = start.elapsed_time(end) / 1000 if self.on_gpu else end - start
        return self.data_wait_seconds + self.batches_per_step * self.forward_seconds

    def timed(self, batches: Iterable[Item]) -> Iterator[Item]:
        """A step's time runs from its first batch's arrival to that of the next step's."""
        arrived, asked, waited = None, time.perf_counter(), 0.0
        for number, batch in enumerate(batches):
            now = time.perf_counter()
            waited += now - asked
            if number % self.batches_per_step == 0:
                if arrived is not None:
                    self.step_seconds, self.data_wait_seconds = now - arrived - self.paused_seconds, waited
                arrived, self.paused_seconds, waited = now, 0.0, 0.0
            yield batch
            asked = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.paused_seconds += time.perf_counter() - start

    def _mark(self) -> None:
        if not self.on_gpu:
            self.marks.append(time.perf_counter())
        else:
            self.marks.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
