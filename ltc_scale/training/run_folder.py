"""The run's folder: whose it is, and that only one job writes to it."""

import hashlib
from pathlib import Path
from typing import Any, ClassVar

from ltc_scale.config.loading import flat_values
from ltc_scale.config.schema import Config
from ltc_scale.errors import UserError
from ltc_scale.locking import FolderLock
from ltc_scale.storage import Document

METRICS, RESULT, MODEL, CHECKPOINTS, ROLL_CALL = "metrics.jsonl", "result.json", "model", "checkpoints", ".roll-call"

OPERATIONAL = (
    *("data.shards", "data.stage", "data.threads", "run.dir", "monitoring."),
    *("train.precision", "train.compile", "train.capture", "train.rehearsal_timeout"),
    *("train.checkpoint_", "train.keep_checkpoints", "train.log_every", "train.evaluation", "train.compare_every"),
    *("train.max_skipped", "train.stop_on_collapse", "train.timeout", "train.startup_timeout"),
)
"""How the keys begin that may change on resume. All others are the recipe."""


class RunCard(Document):
    FILE: ClassVar[str] = "run.json"
    KIND: ClassVar[str] = "run"

    format_version: int = 1
    data_checksum: str
    config: Config
    """As the last start resolved it."""
    weights_checksum: str | None = None
    """Of the weights file that the run began from, if it was given one. The file may move, or go."""

    def identity(self) -> dict[str, Any]:
        recipe = {key: value for key, value in flat_values(self.config).items() if not key.startswith(OPERATIONAL)}
        if isinstance(self.config.model.pretrained, Path):
            recipe["model.pretrained"] = "a file"
        if self.config.train.steps:
            recipe["train.epochs"] = recipe["train.min_steps"] = recipe["train.max_steps"] = None
        return {"the data's checksum": self.data_checksum[:16], **recipe}


def claim(folder: Path, card: RunCard) -> FolderLock:
    """Lock the folder for this job, unless it holds a different run. The lock ends with the process."""
    refuse_other_run(folder, card)
    refusal = f"Another job is training in {folder}. Wait for it to end, or give another run.dir."
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FolderLock(folder / ".lock", refusal)
        refuse_other_run(folder, card)
        earlier = RunCard.load(folder).weights_checksum if (folder / RunCard.FILE).exists() else None
        card.model_copy(update={"weights_checksum": _weights_checksum(card.config) or earlier}).save(folder)
    except OSError as error:
        raise UserError(f"The run folder {folder} cannot be written: {error.strerror}. Give another run.dir.") from None
    return lock


def refuse_other_run(folder: Path, card: RunCard) -> None:
    holds_work = any(path.exists() for path in (folder / RESULT, folder / MODEL, folder / CHECKPOINTS))
    holds_work |= (folder / METRICS).is_file() and (folder / METRICS).stat().st_size > 0
    if not (folder / RunCard.FILE).exists():
        if holds_work:
            raise UserError(f"{folder} holds files that are not this run's. Give a new folder as run.dir.")
        return
    earlier = RunCard.load(folder)
    old, new = earlier.identity(), card.identity()
    if earlier.weights_checksum and (checksum := _weights_checksum(card.config)):
        old["the weights file's checksum"], new["the weights file's checksum"] = earlier.weights_checksum, checksum
    # A start that failed before its first step left nothing to protect, and should not block the corrected command.
    if holds_work and (changed := [key for key in new if old[key] != new[key]]):
        differences = "; ".join(f"{key} was {old[key]} and is now {new[key]}" for key in changed)
        raise UserError(f"{folder} holds a different run: {differences}. Give another run.dir, or delete that folder.")


def _weights_checksum(config: Config) -> str | None:
    if not (isinstance(path := config.model.pretrained, Path) and path.is_file()):
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
