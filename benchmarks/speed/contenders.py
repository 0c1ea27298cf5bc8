"""Each way of training, timed end to end and for the step alone."""

import contextlib
import gc
import io
import signal
import time
from collections.abc import Callable
from functools import cache, cached_property
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import torch
from nvidia.dali.backend import ReleaseUnusedMemory  # type: ignore[attr-defined]
from torch import Tensor

from benchmarks.speed.pillow_loader import pillow_batches
from benchmarks.speed.plain_step import PlainStep, Style
from benchmarks.speed.results import Measurement
from benchmarks.speed.stopwatch import WARM_UP_WINDOWS, Stopwatch, Timing
from ltc_scale.backbones.build import build_backbone
from ltc_scale.config.schema import Config
from ltc_scale.data.orders import BalancedOrders
from ltc_scale.data.pipeline import Batch, Loader
from ltc_scale.data.task import Task
from ltc_scale.reporting.history import read_history
from ltc_scale.reporting.records import Record
from ltc_scale.training.acceleration import CapturedStep, compile_backbone
from ltc_scale.training.assembly import assemble
from ltc_scale.training.learner import wants_bf16
from ltc_scale.training.plan import Cursor
from ltc_scale.training.ranks import Ranks
from ltc_scale.training.run import run_training
from ltc_scale.training.run_folder import METRICS
from ltc_scale.training.signals import StopRequest
from ltc_scale.training.step import Notes


class Shared(NamedTuple):
    """What all contenders take from the trainer."""

    orders: BalancedOrders
    loader: Loader
    batch: Batch
    rate: float


class Contest:
    def __init__(self, config: Config, task: Task, ranks: Ranks, stopwatch: Stopwatch, folder: Path) -> None:
        self.config, self.task, self.ranks, self.stopwatch, self.folder = config, task, ranks, stopwatch, folder
        self.faster_way = cache(self._faster_way)

    def contenders(self) -> dict[str, Callable[[], Measurement]]:
        native, on_gpu = wants_bf16("auto", self.ranks.device), self.ranks.on_gpu
        bf16 = native and on_gpu
        contenders = {
            "ours": self.ours,
            "tuned_pytorch": lambda: self.plain(self.faster_way(bf16)),
            "tuned_pytorch_compiled": lambda: self.plain(self.faster_way(bf16)._replace(compiled=True)),
            "tuned_pytorch_bf16": lambda: self.plain(self.faster_way(True)),
            "papers_way": lambda: self.plain(Style()),
            "limit": self.limit,
        }
        if on_gpu or not native:
            del contenders["tuned_pytorch_bf16"]
        return contenders

    @cached_property
    def shared(self) -> Shared:
        job = assemble(self.config, self.task, self.ranks)
        images, labels = next(job.batches(Cursor()))
        return Shared(job.orders, job.loader, Batch(images.clone(), labels), job.plan.learning_rate)

    def ours(self) -> Measurement:
        """A whole run, timed by its own log."""
        watch = self.stopwatch
        config = self.config.model_copy(deep=True)
        # The last window is left out too: the pipeline has nothing more to decode then.
        config.train.steps = (WARM_UP_WINDOWS + watch.windows + 1) * watch.window
        config.train.log_every, config.run.dir = watch.window, self.folder
        used = self._memory_gauge()
        start, records = time.time(), train_quietly(config, self.task, self.ranks)
        memory = used()
        warm, *timed = [record for record in records[:-1] if record.step >= WARM_UP_WINDOWS * watch.window]
        steps = [record.step_seconds or 0 for record in timed]
        end_to_end = Timing.of(steps, [record.data_wait_seconds or 0 for record in timed], warm.time - start)

        batches, job = repeat(self.shared.batch), assemble(self.config, self.task, self.ranks)
        alone = watch.measure(lambda batch: job.step(1, batch.images, batch.labels, 0.5, 1.0, Notes()), batches)
        notes = self._notes(job.learner.bf16)
        return Measurement(end_to_end=end_to_end, step_alone=alone, gpu_memory_bytes=memory, notes=notes)

    def plain(self, style: Style) -> Measurement:
        orders, loader, batch, rate = self.shared
        used = self._memory_gauge()
        step = PlainStep(self.config, self.task, self.ranks, style, rate)
        end_to_end = self.stopwatch.measure(step, pillow_batches(orders, loader, self.ranks, pinned=style.tuned))
        memory = used()
        notes = ["bf16" if style.bf16 else "float32", "chunks" if style.chunks else "a pass per domain"]
        alone = self.stopwatch.measure(step, repeat(batch))
        return Measurement(end_to_end=end_to_end, step_alone=alone, gpu_memory_bytes=memory, notes=notes)

    def limit(self) -> Measurement:
        """No data, no head, ordinary BatchNorm, and no word between ranks."""
        train, device, images = self.config.train, self.ranks.device, self.shared.batch.images
        bf16, captured = wants_bf16(train.precision, device), train.capture and self.ranks.on_gpu
        used = self._memory_gauge()
        network = build_backbone(self.config.model.backbone, images.shape[-1]).network
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimizer = torch.optim.AdamW(network.parameters(), fused=True, capturable=captured)
        if train.compile:
            compile_backbone(network)

        def step(images: Tensor) -> Tensor:
            with torch.autocast(device.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
                loss = (network(images).float() - 1).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        timing = self.stopwatch.measure(CapturedStep(step) if captured else step, repeat(images))
        return Measurement(end_to_end=timing, step_alone=timing, gpu_memory_bytes=used(), notes=self._notes(bf16))

    def _faster_way(self, bf16: bool) -> Style:
        """Of the two plain ways to take BatchNorm statistics per domain."""
        trial = self.stopwatch._replace(window=max(1, self.stopwatch.window // 4), windows=2)

        def seconds(style: Style) -> float:
            step = PlainStep(self.config, self.task, self.ranks, style, self.shared.rate)
            return max(self.ranks.gather(trial.measure(step, repeat(self.shared.batch)).fastest))

        return min((Style(tuned=True, bf16=bf16, chunks=chunks) for chunks in (False, True)), key=seconds)

    def _notes(self, bf16: bool) -> list[str]:
        flags = {"compiled": self.config.train.compile, "captured": self.config.train.capture and self.ranks.on_gpu}
        return ["bf16" if bf16 else "float32", *(name for name, on in flags.items() if on)]

    def _memory_gauge(self) -> Callable[[], int | None]:
        """Clear up after the last contender. The gauge tells what the next takes of the card, DALI's pool included."""
        gc.collect()
        torch.compiler.reset()
        if not self.ranks.on_gpu:
            return lambda: None
        torch.cuda.empty_cache()
        ReleaseUnusedMemory()
        free = torch.cuda.mem_get_info()[0]
        return lambda: free - torch.cuda.mem_get_info()[0]


def train_quietly(config: Config, task: Task, ranks: Ranks) -> list[Record]:
    """What `ltc-scale train` does. Returns the run's log."""
    assert config.run.dir is not None
    log = config.run.dir / METRICS
    handlers = {number: signal.getsignal(number) for number in signal.Signals}
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            if status := run_training(config, task, StopRequest()):
                raise SystemExit(status)
    finally:
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)
    return ranks.on_first(lambda: list(read_history(log)))
