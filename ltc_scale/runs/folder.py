"""A run's folder: what lies where, and whose it is."""

import filecmp
import shutil
from pathlib import Path

from ltc_scale.errors import UserError, note
from ltc_scale.locking import FolderLock
from ltc_scale.runs.cards import Result, RunCard
from ltc_scale.runs.history import Record, read_history
from ltc_scale.storage import write_whole
from ltc_scale.text import printable

LOG_SUFFIXES = (".log", ".out", ".err")
"""A job's output may be sent to its folder before the run begins."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.model, self.metrics = path, path / "model", path / "metrics.jsonl"
        self.checkpoints, self.roll_call = path / "checkpoints", path / ".roll-call"

    @property
    def first_stage(self) -> "RunFolder":
        """A run of its own: the one on frozen features, which fine-tuning may follow."""
        return RunFolder(self.path / "frozen")

    def card(self) -> RunCard | None:
        return RunCard.load(self.path) if (self.path / RunCard.FILE).exists() else None

    def result(self) -> Result | None:
        """A run has finished when it has one: the result is written last."""
        return Result.load(self.path) if (self.path / Result.FILE).exists() else None

    def history(self) -> list[Record]:
        return list(read_history(self.metrics))

    def has_model(self) -> bool:
        return _is_model(self.model)

    def earlier_run(self) -> RunCard | None:
        """A start that failed before its first step left nothing to protect, and must not block the right command."""
        holds_work = any(path.exists() for path in (self.path / Result.FILE, self.model, self.checkpoints))
        holds_work |= self.metrics.is_file() and self.metrics.stat().st_size > 0
        if card := self.card():
            return card if holds_work else None
        for path in self.path.iterdir() if self.path.is_dir() else ():
            if not (path.name.startswith(".") or path.suffix in LOG_SUFFIXES or path.name == "lost+found"):
                raise UserError(
                    f"{self.path} holds files that are not this run's, such as {printable(path.name)}. Give a new or "
                    "empty folder as run.dir."
                )
        return None

    def lock(self) -> FolderLock:
        """It ends with the process."""
        self.earlier_run()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            refusal = f"Another job is training in {self.path}. Wait for it to end, or give another run.dir."
            return FolderLock(self.path / ".lock", refusal)
        except OSError as error:
            raise UserError(
                f"The run folder {self.path} cannot be written: {error.strerror}. Give another run.dir."
            ) from None

    def record(self, card: RunCard) -> None:
        """Write run.json, unless the folder holds a different run."""
        if earlier := self.refuse_other_run(card):
            kept = earlier.model_dump(include={"automatic", "begun_with"})
            card = card.model_copy(
                update=kept | {"weights_checksum": card.weights_checksum or earlier.weights_checksum}
            )
        self.path.mkdir(exist_ok=True)
        card.save(self.path)

    def refuse_other_run(self, card: RunCard) -> RunCard | None:
        """Returns the card of the same run, if that has begun here."""
        changed = card.differences(earlier) if (earlier := self.earlier_run()) else []
        if not earlier and (frozen := self.first_stage.earlier_run()):
            changed = card.differences_of_task(frozen) if card.config.train.finetune else card.differences(frozen)
        if changed:
            raise UserError(f"{self.path} holds a different run: {'; '.join(changed)}. Give another run.dir.")
        return earlier

    def take_first_stage(self, *, with_history: bool) -> None:
        """Make its model and result this run's. The result goes last, so a kill leaves this to be done again."""
        stage = self.first_stage
        files = [stage.metrics] if with_history else []
        for file in [*files, *sorted(stage.model.iterdir(), reverse=True), stage.path / Result.FILE]:
            (copy := self.path / file.relative_to(stage.path)).parent.mkdir(exist_ok=True)
            write_whole(copy, file.read_bytes())
        shutil.rmtree(stage.path)

    def is_taking_first_stage(self) -> bool:
        """Whether all that is here of a model and a result is a copy of the first stage's."""
        stage = self.first_stage
        files = [file for file in (self.path / Result.FILE, *self.model.glob("[!.]*")) if file.exists()]
        originals = [stage.path / file.relative_to(self.path) for file in files]
        return bool(stage.result()) and all(
            original.exists() and filecmp.cmp(file, original) for file, original in zip(files, originals, strict=True)
        )


def find_model(path: str | Path) -> Path:
    """`path` is a model folder, or the folder of the run that made one."""
    run = RunFolder(Path(path).expanduser())
    if found := next(filter(_is_model, (run.path, run.model)), None):
        return found
    if run.result():
        raise UserError(f"The run in {run.path} has finished, but its model has been moved. Give that folder.")
    if run.first_stage.has_model():
        note(f"The run in {run.path} has not finished fine-tuning, so this is the model of its frozen stage.")
        return run.first_stage.model
    if (run.path / RunCard.FILE).is_file():
        raise UserError(f"The run in {run.path} has no model yet. Finish it with the command that started it.")
    raise UserError(f"There is no model in {run.path}. Give a finished run's folder, or the `model` folder inside it.")


def find_run(path: Path) -> RunFolder:
    """`path` is a run's folder, or the model folder inside one."""
    parent = RunFolder(path.parent)
    return parent if path == parent.model and parent.card() else RunFolder(path)


def find_shards(path: Path, option: str) -> Path:
    """Those that a run was trained on. `option` is how the user gives others."""
    card = find_run(path.expanduser()).card()
    if not (card and (shards := card.config.data.shards)):
        raise UserError(f"{path} is a model without its run, so its shards are not known. Give them as {option}.")
    if not shards.is_dir():
        raise UserError(f"The run's shards are no longer in {shards}. Give them as {option}.")
    return shards


def _is_model(folder: Path) -> bool:
    return (folder / "model.json").is_file()
