"""Checkpoints: safetensors and JSON, visible only when whole. The first rank writes all state, as whole tensors."""

import hashlib
import math
import os
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any, ClassVar

import safetensors.torch
import torch
from pydantic import BaseModel
from safetensors import SafetensorError
from torch import Tensor

from ltc_scale.config.schema import TrainSettings
from ltc_scale.errors import UserError, note
from ltc_scale.method.scores import effective_classes
from ltc_scale.runs.model import Learnt
from ltc_scale.storage import DamagedError, Document

TENSORS = "state.safetensors"


class Cursor(BaseModel):
    step: int = 0
    """Steps done."""
    position: int = 0
    """Images taken from each domain, by all ranks together."""
    progress: Fraction = Fraction(0)
    """Exact, so that the schedule keeps its place when the number of ranks, and so of steps, changes."""


class Health(BaseModel):
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    collapsed_in_a_row: int = 0
    predicted: list[float] = []
    """Recent target predictions, counted by class, the older ones fading."""
    expected_classes: float | None = None
    """How many classes the target has, in effect, by the frozen stage."""

    @property
    def predicted_classes(self) -> float | None:
        return effective_classes(torch.tensor(self.predicted)) if any(self.predicted) else None


class CheckpointCard(Document):
    """Data order, augmentation and dropout are functions of the seed and the cursor, so this is the random state."""

    FILE: ClassVar[str] = "checkpoint.json"
    KIND: ClassVar[str] = "checkpoint"

    format_version: int = 1
    cursor: Cursor = Cursor()
    health: Health = Health()
    loss_scale: dict[str, int | float] = {}  # noqa: RUF012
    """The state of fp16's loss scaling; empty in any other precision."""
    source_shares: list[float] = []  # noqa: RUF012
    """Of the classes, as the sources are being drawn; empty for their own."""
    inherited: Learnt = Learnt()
    """From the model that the run started from, which may move or go."""
    sha256: str = ""
    """Of the tensors' file, and then of the cursor."""

    def checksum(self, folder: Path) -> str:
        with (folder / TENSORS).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(repr((self.cursor.step, self.cursor.position, str(self.cursor.progress))).encode())
        return digest.hexdigest()


class Checkpoints:
    def __init__(self, folder: Path, settings: TrainSettings[Any]) -> None:
        self.folder, self.settings = folder, settings
        self.writer = ThreadPoolExecutor(1, "checkpoint")
        self.writing: Future[None] | None = None
        self.started_at = time.monotonic()
        self.saved_at: float | None = None
        """When the newest whole checkpoint was written, in seconds since 1970."""

    def due_by_step(self, step: int) -> bool:
        return step % (self.settings.checkpoint_every or math.inf) == 0

    def due_by_time(self) -> bool:
        overdue = time.monotonic() - self.started_at > 60 * self.settings.checkpoint_minutes
        return overdue and not self.settings.checkpoint_every

    def save(self, card: CheckpointCard, tensors: dict[str, Tensor]) -> None:
        """Training waits only for a copy to host memory; a thread does the rest."""
        self.wait()
        self.started_at = time.monotonic()
        copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        self.writing = self.writer.submit(self._write, card.model_copy(deep=True), copies)

    def wait(self) -> None:
        writing, self.writing = self.writing, None
        if writing:
            writing.result()

    def raise_if_failed(self) -> None:
        if self.writing and self.writing.done():
            self.wait()

    def newest_whole(self) -> Path | None:
        """Damaged checkpoints are set aside, not deleted."""
        damaged: list[Path] = []
        for path in reversed(self._all()):
            if _is_whole(path):
                for bad in damaged:
                    note(f"The checkpoint {bad} is damaged; resuming from {path.name}.")
                    bad.rename(bad.with_name(f"damaged-{bad.name}-{time.time_ns()}"))
                self.saved_at = path.stat().st_mtime
                return path
            damaged.append(path)
        if damaged:
            raise UserError(f"Every checkpoint in {self.folder} is damaged. Restore one, or delete them to start over.")
        return None

    def _all(self) -> list[Path]:
        return sorted(self.folder.glob("step-" + "[0-9]" * 9))

    def _write(self, card: CheckpointCard, tensors: dict[str, Tensor]) -> None:
        partial, discarded = self.folder / ".partial", self.folder / ".discarded"
        try:
            for leftover in (partial, discarded):
                shutil.rmtree(leftover, ignore_errors=True)
            partial.mkdir(parents=True)
            safetensors.torch.save_file({name: t.contiguous() for name, t in tensors.items()}, partial / TENSORS)
            with (partial / TENSORS).open("rb") as file:
                os.fsync(file.fileno())
            card.sha256 = card.checksum(partial)
            card.save(partial)
            partial.rename(self.folder / f"step-{card.cursor.step:09d}")
        except (OSError, SafetensorError) as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise UserError(
                f"A checkpoint could not be written to {self.folder}: {getattr(error, 'strerror', None) or error}. "
                "Earlier ones are intact. Make room, and the same command resumes."
            ) from None
        self.saved_at = time.time()
        for old in self._all()[: -self.settings.keep_checkpoints]:
            # Renamed first, so that a crash leaves no half of a checkpoint under a checkpoint's name.
            shutil.rmtree(old.rename(discarded))


@torch.no_grad()
def restore(path: Path, tensors: dict[str, Tensor]) -> CheckpointCard:
    stored = safetensors.torch.load_file(path / TENSORS)
    for name, tensor in tensors.items():
        if name not in stored or stored[name].shape != tensor.shape:
            raise UserError(
                f"The checkpoint {path} has no {name} of this model's shape. Resume with the release of ltc-scale that "
                "wrote it, or give a new run.dir."
            )
        tensor.copy_(stored[name])
    return CheckpointCard.load(path)


def _is_whole(path: Path) -> bool:
    try:
        card = CheckpointCard.load(path)
        return card.sha256 == card.checksum(path)
    except (DamagedError, FileNotFoundError):
        return False
