"""Each way of training, timed end to end and for the step alone."""

import contextlib
import gc
import io
import shutil
import signal
import time
from collections.abc import Callable
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import NamedTuple, cast

import torch
from nvidia.dali.backend import ReleaseUnusedMemory  # type: ignore[attr-defined]
from torch import Tensor

from benchmarks.speed.results import Measurement
from benchmarks.speed.stopwatch import WARM_UP_WINDOWS, Stopwatch, Timing
from harness.pillow_loader import pillow_batches
from harness.plain_step import PlainStep, Style
from ltc_scale.backbones.build import build_backbone
from ltc_scale.backbones.cpu_convolutions import speed_up_convolutions
from ltc_scale.backbones.stages import fix_first_stages
from ltc_scale.config.schema import Config, Resolved
from ltc_scale.data.source import ImageSource
from ltc_scale.data.task import Task
from ltc_scale.distributed.launchers import StopRequest
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.method.batch import Batch
from ltc_scale.metrics.recorder import Notes
from ltc_scale.runs.checkpoints import Cursor
from ltc_scale.runs.folder import RunFolder
from ltc_scale.runs.history import Record
from ltc_scale.training.assembly import assemble
from ltc_scale.training.fast_path.acceleration import CapturedStep, compile_backbone
from ltc_scale.training.fast_path.rehearsal import FastPath
from ltc_scale.training.learner import autocast
from ltc_scale.training.stages import run_training


class Shared(NamedTuple):
    """What all contenders take from the trainer."""

    source: ImageSource
    batch: Batch
    rate: float
    precision: str
    path: FastPath


class Contest:
    def __init__(self, config: Resolved, task: Task, ranks: Ranks, stopwatch: Stopwatch, folder: Path) -> None:
        self.config, self.task, self.ranks, self.stopwatch, self.folder = config, task, ranks, stopwatch, folder

    def contenders(self) -> dict[str, Callable[[], Measurement]]:
        return {
            "ours": self.ours,
            "tuned_pytorch": lambda: self.plain(self.tuned),
            "tuned_pytorch_compiled": lambda: self.plain(self.tuned._replace(compiled=True)),
            "papers_way": lambda: self.plain(Style()),
            "limit": self.limit,
        }

    @cached_property
    def shared(self) -> Shared:
        job = assemble(self.config, self.task, self.ranks)
        batch = next(job.batches(Cursor()))
        assert isinstance(job.source, ImageSource)
        kept = batch._replace(inputs=batch.inputs.clone())
        return Shared(job.source, kept, job.plan.learning_rate, job.learner.precision, job.step.path)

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
        self.ranks.on_first(lambda: shutil.rmtree(self.folder))
        warm, *timed = [record for record in records[:-1] if record.step >= WARM_UP_WINDOWS * watch.window]
        steps = [record.step_seconds or 0 for record in timed]
        waits = [record.data_wait_seconds or 0 for record in timed]
        end_to_end = Timing(steps=steps, waits=waits, warm_up_seconds=warm.time - start)

        batches, job = repeat(self.shared.batch), assemble(self.config, self.task, self.ranks)
        job.step.prepare()
        alone = self.briefly.measure(lambda batch: job.step(1, batch, 0.5, 1.0, Notes()), batches)
        return Measurement(end_to_end=end_to_end, step_alone=alone, gpu_memory_bytes=memory, notes=self._notes())

    def plain(self, style: Style) -> Measurement:
        source, batch, rate, *_ = self.shared
        used = self._memory_gauge()
        step = PlainStep(self.config, self.task, self.ranks, style, rate)
        end_to_end = self.stopwatch.measure(step, pillow_batches(source, self.ranks, pinned=style.tuned))
        memory = used()
        notes = [style.precision, "chunks" if style.chunks else "a pass per domain"]
        alone = self.briefly.measure(step, repeat(batch))
        return Measurement(end_to_end=end_to_end, step_alone=alone, gpu_memory_bytes=memory, notes=notes)

    def limit(self) -> Measurement:
        """No data, no head, ordinary BatchNorm, and no word between ranks."""
        device, images, path = self.ranks.device, self.shared.batch.inputs, self.shared.path
        used = self._memory_gauge()
        network = build_backbone(self.config.model.backbone, images.shape[-1]).network
        fix_first_stages(self.config.model.backbone, network, self.config.train.fixed_stages)
        speed_up_convolutions(network)
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimizer = torch.optim.AdamW(network.parameters(), fused=True, capturable=path.captured)
        if path.compiled:
            compile_backbone(network)

        def step(images: Tensor) -> Tensor:
            with autocast(self.shared.precision, device):
                loss = (network(images).float() - 1).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        timing = self.stopwatch.measure(CapturedStep(step, images) if path.captured else step, repeat(images))
        return Measurement(end_to_end=timing, step_alone=timing, gpu_memory_bytes=used(), notes=self._notes())

    @property
    def briefly(self) -> Stopwatch:
        return self.stopwatch._replace(window=max(1, self.stopwatch.window // 2), windows=1)

    @cached_property
    def tuned(self) -> Style:
        """In our precision, with the faster of the two plain ways to take BatchNorm statistics per domain."""

        def seconds(style: Style) -> float:
            step = PlainStep(self.config, self.task, self.ranks, style, self.shared.rate)
            timing = self.briefly._replace(windows=3).measure(step, repeat(self.shared.batch))
            return max(self.ranks.gather(min(timing.steps)))

        return min((Style(True, self.shared.precision, chunks) for chunks in (False, True)), key=seconds)

    def _notes(self) -> list[str]:
        return [self.shared.precision, *(name for name, on in self.shared.path._asdict().items() if on)]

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


def train_quietly(config: Resolved, task: Task, ranks: Ranks) -> list[Record]:
    """What `ltc-scale train` does. Returns the run's log."""
    assert config.run.dir is not None
    folder = RunFolder(config.run.dir)
    handlers = {number: signal.getsignal(number) for number in signal.Signals}
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            if status := run_training(cast(Config, config), task, ranks, StopRequest()):
                raise SystemExit(status)
    finally:
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)
    return ranks.on_first(folder.history)
