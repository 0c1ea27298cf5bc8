"""Timing steps in windows. Loaders deliver in bursts and a GPU runs behind its host, so single steps say little."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

import psutil
import torch
from pydantic import BaseModel, computed_field

WARM_UP_WINDOWS = 1

Item = TypeVar("Item")


def cpu_seconds() -> float:
    """Of this process and its loader's workers. Unlike the wall clock, it hardly feels other programs."""
    seconds = time.process_time() + sum(os.times()[2:4])
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:2])
    return seconds


class Timing(BaseModel):
    """Seconds a step, in each window."""

    steps: list[float]
    waits: list[float]
    warm_up_seconds: float

    @computed_field  # type: ignore[prop-decorator]
    @property
    def median(self) -> float:
        return statistics.median(self.steps)

    @property
    def data_wait_share(self) -> float:
        return sum(self.waits) / sum(self.steps)

    def __add__(self, later: "Timing") -> "Timing":
        return self.model_copy(update={"steps": self.steps + later.steps, "waits": self.waits + later.waits})


class Stopwatch(NamedTuple):
    window: int
    """Steps that are timed together."""
    windows: int
    device: torch.device

    def measure(self, step: Callable[[Item], object], batches: Iterator[Item]) -> Timing:
        start = time.time()
        self._time(step, batches, WARM_UP_WINDOWS * self.window)
        warm_up = time.time() - start
        timed = [self._time(step, batches, self.window) for _ in range(self.windows)]
        steps, waits = ([seconds / self.window for seconds in column] for column in zip(*timed, strict=True))
        return Timing(steps=steps, waits=waits, warm_up_seconds=warm_up)

    def _time(self, step: Callable[[Item], object], batches: Iterator[Item], count: int) -> tuple[float, float]:
        start, waited = time.perf_counter(), 0.0
        for _ in range(count):
            asked = time.perf_counter()
            batch = next(batches)
            waited += time.perf_counter() - asked
            step(batch)
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start, waited
