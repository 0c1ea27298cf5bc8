"""Timing steps in windows. Loaders deliver in bursts and a GPU runs behind its host, so single steps say little."""

import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import psutil
import torch
from pydantic import BaseModel

WARM_UP_WINDOWS = 2

Item = TypeVar("Item")


def cpu_seconds() -> float:
    """Of this process and its loader's workers. Unlike the wall clock, it hardly feels other programs."""
    seconds = time.process_time() + sum(os.times()[2:4])
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:2])
    return seconds


class Timing(BaseModel):
    """Seconds a step, over the windows."""

    median: float
    fastest: float
    slowest: float
    warm_up_seconds: float
    data_wait_share: float

    @classmethod
    def of(cls, steps: Sequence[float], waits: Sequence[float], warm_up_seconds: float) -> "Timing":
        return cls(
            median=statistics.median(steps),
            fastest=min(steps),
            slowest=max(steps),
            warm_up_seconds=warm_up_seconds,
            data_wait_share=sum(waits) / sum(steps),
        )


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
        return Timing.of(steps, waits, warm_up)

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
