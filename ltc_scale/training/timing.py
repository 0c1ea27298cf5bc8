"""Where a rank's time goes, measured without making the host wait for the device."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

Item = TypeVar("Item")


class StepClock:
    """All ranks' steps take equally long, since they wait for each other. A straggler shows in `own_seconds`: its
    wait for data and its backbone's forward pass, which involve no other rank."""

    def __init__(self, backbone: nn.Module, on_gpu: bool) -> None:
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
        return self.data_wait_seconds + self.forward_seconds

    def timed(self, batches: Iterable[Item]) -> Iterator[Item]:
        """A step's time runs from one batch's arrival to the next one's."""
        arrived, asked = None, time.perf_counter()
        for batch in batches:
            now = time.perf_counter()
            if arrived is not None:
                self.step_seconds, self.data_wait_seconds = now - arrived - self.paused_seconds, now - asked
            arrived, self.paused_seconds = now, 0.0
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
