"""What `ltc-scale check` tries. Each check runs on all ranks, with the job's own code, and leaves nothing behind."""

import math
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from importlib.metadata import version
from itertools import count

import numpy as np
import torch
from nvidia import dali

from ltc_scale.backbones.build import refuse_partial_patches
from ltc_scale.config.automatic import resolve
from ltc_scale.config.schema import Config
from ltc_scale.data.roles import assign_roles
from ltc_scale.data.task import Task
from ltc_scale.distributed.devices import cuda_versions, device_name
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.errors import UserError
from ltc_scale.host import explain_lack_of_memory
from ltc_scale.metrics.recorder import Notes
from ltc_scale.runs.cards import RunCard
from ltc_scale.runs.checkpoints import Cursor
from ltc_scale.runs.folder import RunFolder
from ltc_scale.training.assembly import Job, assemble
from ltc_scale.training.earlier_model import first_backbone
from ltc_scale.training.fast_path.rehearsal import may_capture
from ltc_scale.training.stages import filled_in

SAMPLE_SECONDS = 2
COLLECTIVE_ELEMENTS = 2**23


class Checks:
    def __init__(self, config: Config, task: Task, ranks: Ranks) -> None:
        filled, self.task = ranks.together(lambda: filled_in(config, task, None))
        self.config, self.given, self.ranks = resolve(filled, ranks.on_gpu), config, ranks

    def in_order(self) -> dict[str, Callable[[], str]]:
        checks = {
            "software": self.software,
            "devices": self.devices,
            "collectives": self.collectives,
            "shards": self.shards,
            "weights": self.weights,
            "decoding": self.decoding,
            "training step": self.training_step,
            "run folder": self.run_folder,
        }
        return {name: partial(self._attempt, check) for name, check in checks.items()}

    def software(self) -> str:
        own = f"torch {torch.__version__}, deepspeed {version('deepspeed')}, DALI {dali.__version__}"
        if len(kinds := set(self.ranks.gather(own))) > 1:
            raise UserError(f"The ranks differ: {'; '.join(sorted(kinds))}. Install the same versions on all nodes.")
        return own

    def devices(self) -> str:
        own = f"{device_name(self.ranks.device)} ({cuda_versions()})" if self.ranks.on_gpu else "cpu"
        found = self.ranks.gather(own)
        return ", ".join(f"{found.count(kind)} × {kind}" for kind in sorted(set(found)))

    def collectives(self) -> str:
        world = self.ranks.world
        if world == 1:
            return "one rank needs none"
        own = torch.full([COLLECTIVE_ELEMENTS], self.ranks.rank + 1.0, device=self.ranks.device)
        self.ranks.sum(own).max().item()  # The first one sets up the connections.
        start = time.perf_counter()
        right = bool((self.ranks.sum(own) == world * (world + 1) / 2).all())
        seconds = time.perf_counter() - start
        if not right:
            raise UserError(f"Rank {self.ranks.rank} got a wrong sum. Suspect its node's network or memory.")
        return f"{world} ranks sum {own.nbytes / 1e6:.0f} MB in {1000 * seconds:.1f} ms"

    def shards(self) -> str:
        def measure() -> float:
            domains = assign_roles(self.task, self.config.data.holdout).training
            generator = np.random.default_rng(self.ranks.rank)
            return _rate(len(d.read(generator.integers(len(d), size=16))) for _ in count() for d in domains)

        slowest = min(self.ranks.gather(self.ranks.together(measure)))
        return f"all files are there; the slowest rank reads {slowest:,.0f} images/s from {self.task.folder}"

    def weights(self) -> str:
        model = self.config.model
        if self.ranks.is_first:
            refuse_partial_patches(first_backbone(self.config, True), self.config.data.image_size)
        return f"{model.backbone} {'has its pretrained weights' if model.pretrained else 'starts at random'}"

    def decoding(self) -> str:
        job = self.job

        def measure() -> float:
            batches = job.batches(Cursor())
            first = next(batches)  # It builds the pipeline.
            if not first.inputs.isfinite().all():
                raise UserError(f"DALI gives rank {self.ranks.rank} images that are not finite. Reinstall it.")
            return _rate(job.source.layout.images.stop for _ in batches)

        slowest = min(self.ranks.gather(self.ranks.together(measure)))
        return f"the slowest rank decodes {slowest:,.0f} images/s on the {'GPU' if self.ranks.on_gpu else 'CPU'}"

    def training_step(self) -> str:
        batch = self.ranks.together(lambda: next(self.job.batches(Cursor())))
        if self.config.train.accumulate > 1:  # A batch needs more memory when gradients are waiting.
            self.job.step.accumulate(batch, 0.0)
        report = self.job.step(1, batch, 0.0, 1.0, Notes())()
        if not math.isfinite(loss := sum(report.losses.values())):
            raise UserError("The first step's loss is not finite. Try train.precision=float32.")
        memory = f", in {torch.cuda.max_memory_reserved() / 1e9:.1f} GB of GPU memory" if self.ranks.on_gpu else ""
        return f"one step ran, with a loss of {loss:.2f}{memory}"

    def run_folder(self) -> str:
        folder, size = self.config.run.dir, sum(tensor.nbytes for tensor in self.job.tensors().values())
        assert folder is not None
        if not self.ranks.is_first:
            return ""
        if earlier := (run := RunFolder(folder)).earlier_run():
            run.refuse_other_run(
                RunCard.of(self.given, resolve(earlier.fill_in(self.given), self.ranks.on_gpu), self.task)
            )
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
        # Beside those that are kept: the one being written, and the model.
        needed, free = size * (self.config.train.keep_checkpoints + 2), shutil.disk_usage(nearest).free
        room = f"{folder} needs {needed / 1e6:,.0f} MB for checkpoints and has {free / 1e6:,.0f} MB free"
        if needed > free:
            raise UserError(f"{room}. Make room, give another run.dir, or lower train.keep_checkpoints.")
        return room

    @cached_property
    def job(self) -> Job:
        """Without the pretrained weights, which have their own check, and without compiling, which takes minutes.

        A frozen stage is checked as the fine-tuning of its backbone, which asks more and needs no pass over all images.
        """
        config = self.config.model_copy(deep=True)
        if config.train.finetune:
            may_capture(config.train)
        config.train.recompute &= config.train.finetune
        config.train.compile = config.train.capture = False
        config.train.batch_per_domain = config.train.batch_per_domain if config.train.finetune else 2
        config.train.finetune = True
        return assemble(config, self.task, self.ranks, resuming=True)

    def _attempt(self, check: Callable[[], str]) -> str:
        try:
            return check()
        except (RuntimeError, OSError, MemoryError) as error:
            lack = explain_lack_of_memory(error, "check")
            raise UserError(lack or f"Rank {self.ranks.rank} on {socket.gethostname()}: {error}") from None


def _rate(amounts: Iterable[int]) -> float:
    start, total = time.perf_counter(), 0
    for amount in amounts:
        total += amount
        if time.perf_counter() - start > SAMPLE_SECONDS:
            break
    return total / (time.perf_counter() - start)
