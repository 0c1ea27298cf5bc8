"""A run's folder: what lies where, whose it is, and what came of the run."""

from pathlib import Path
from typing import Any, ClassVar, Self, cast

from ltc_scale.config.loading import recipe_values
from ltc_scale.config.schema import Config, Resolved
from ltc_scale.data.task import Task
from ltc_scale.errors import UserError
from ltc_scale.locking import FolderLock
from ltc_scale.runs.history import Record, read_history
from ltc_scale.storage import Document, file_sha256


class Result(Document):
    FILE: ClassVar[str] = "result.json"
    KIND: ClassVar[str] = "result"

    format_version: int = 1
    method: str
    target: str
    seed: int
    uses_target_labels: bool
    """True for the oracle alone."""
    target_accuracy: float | None
    """In percent, of the model in the run's folder; None if the target has no labels."""
    target_images: int
    source_accuracy: dict[str, float]
    """In percent, on images that were not trained on."""
    target_score: float
    """From 0 to 1, and needs no labels."""
    steps: int
    skipped_steps: int
    resumed_from: int
    """The step at which the last start began."""
    images_per_second: float | None
    device: str
    ranks: int
    compiled: bool | None = None
    captured: bool | None = None
    """What the last start ran; None if its release did not say."""
    graph_nodes: int
    graph_digests: list[str]
    neighbour_weight: float | None
    """Of the saved model, on the target's images."""
    own_class_share: float | None
    """Over the last logged steps, on source images."""

    def summary(self) -> str:
        if self.target_accuracy is None:
            return f"{self.target} has no labels to score on; its label-free score is {self.target_score:.3f}."
        return f"Accuracy on {self.target}: {self.target_accuracy:.2f}% of {self.target_images:,} images."


class RunCard(Document):
    FILE: ClassVar[str] = "run.json"
    KIND: ClassVar[str] = "run"

    format_version: int = 1
    data_checksum: str
    config: Config
    """As the last start resolved it."""
    weights_checksum: str | None = None
    """Of the weights file that the run began from, if it was given one. The file may move, or go."""

    @classmethod
    def of(cls, config: Resolved, task: Task) -> Self:
        config = config.model_copy(deep=True)
        config.data.shards, config.data.sources = task.folder.absolute(), task.sources
        weights = config.model.pretrained
        checksum = file_sha256(weights)[:16] if isinstance(weights, Path) and weights.is_file() else None
        return cls(data_checksum=task.manifest.checksum(), config=cast(Config, config), weights_checksum=checksum)

    def differences(self, earlier: "RunCard") -> list[str]:
        old, new = earlier._identity(), self._identity()
        if earlier.weights_checksum and self.weights_checksum:
            key = "the weights file's checksum"
            old[key], new[key] = earlier.weights_checksum, self.weights_checksum
        return [f"{key} was {old[key]} and is now {new[key]}" for key in new if key in old and old[key] != new[key]]

    def _identity(self) -> dict[str, Any]:
        recipe = recipe_values(self.config)
        if isinstance(self.config.model.pretrained, Path):
            recipe["model.pretrained"] = "a file"
        if self.config.train.steps:
            recipe["train.epochs"] = recipe["train.min_steps"] = recipe["train.max_steps"] = None
        return {"the data's checksum": self.data_checksum[:16], **recipe}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.model, self.metrics = path, path / "model", path / "metrics.jsonl"
        self.checkpoints, self.roll_call = path / "checkpoints", path / ".roll-call"

    def card(self) -> RunCard | None:
        return RunCard.load(self.path) if (self.path / RunCard.FILE).exists() else None

    def result(self) -> Result | None:
        """A run has finished when it has one: the result is written last."""
        return Result.load(self.path) if (self.path / Result.FILE).exists() else None

    def history(self) -> list[Record]:
        return list(read_history(self.metrics))

    def has_model(self) -> bool:
        return _is_model(self.model)

    def claim(self, card: RunCard) -> FolderLock:
        """Lock the folder for this job, unless it holds a different run. The lock ends with the process."""
        self.refuse_other_run(card)
        refusal = f"Another job is training in {self.path}. Wait for it to end, or give another run.dir."
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FolderLock(self.path / ".lock", refusal)
            self.refuse_other_run(card)
            checksum = card.weights_checksum or (self.card() or card).weights_checksum
            card.model_copy(update={"weights_checksum": checksum}).save(self.path)
        except OSError as error:
            raise UserError(
                f"The run folder {self.path} cannot be written: {error.strerror}. Give another run.dir."
            ) from None
        return lock

    def refuse_other_run(self, card: RunCard) -> None:
        # A start that failed before its first step left nothing to protect, and should not block the corrected command.
        holds_work = any(path.exists() for path in (self.path / Result.FILE, self.model, self.checkpoints))
        if not (holds_work or (self.metrics.is_file() and self.metrics.stat().st_size)):
            return
        if not (earlier := self.card()):
            raise UserError(f"{self.path} holds files that are not this run's. Give a new folder as run.dir.")
        if changed := "; ".join(card.differences(earlier)):
            raise UserError(
                f"{self.path} holds a different run: {changed}. Give another run.dir, or delete that folder."
            )


def find_model(path: str | Path) -> Path:
    """`path` is a model folder, or the folder of the run that made one."""
    run = RunFolder(Path(path).expanduser())
    if found := next(filter(_is_model, (run.path, run.model)), None):
        return found
    if (run.path / RunCard.FILE).is_file():
        raise UserError(f"The run in {run.path} has no model yet. Finish it with the command that started it.")
    raise UserError(f"There is no model in {run.path}. Give a finished run's folder, or the `model` folder inside it.")


def find_run(path: Path) -> RunFolder:
    """`path` is a run's folder, or the model folder inside one."""
    parent = RunFolder(path.parent)
    return parent if path == parent.model and parent.card() else RunFolder(path)


def _is_model(folder: Path) -> bool:
    return (folder / "model.json").is_file()
