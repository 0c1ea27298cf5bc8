"""What a run's folder holds, whether the run has finished or not."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from ltc_scale.data.sharding.catalogue import printable
from ltc_scale.reporting.history import read_history
from ltc_scale.reporting.records import Record
from ltc_scale.reporting.result import Result
from ltc_scale.storage import Document


class RunNotes(Document):
    """run.json with its settings unchecked: a report only shows them."""

    FILE: ClassVar[str] = "run.json"
    KIND: ClassVar[str] = "run"

    format_version: int = 1
    data_checksum: str
    config: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    data_checksum: str
    settings: dict[str, Any]
    history: list[Record]
    result: Result | None

    @property
    def target(self) -> str:
        return self.settings["data.target"]


def read_runs(paths: list[Path]) -> list[Run]:
    """Each is named by the part of its path that the others lack."""
    folders = list(dict.fromkeys(_run_folder(path.resolve()) for path in paths))
    root = os.path.commonpath([folder.parent for folder in folders])
    return [_read(str(folder.relative_to(root)), folder) for folder in folders]


def _run_folder(path: Path) -> Path:
    return path.parent if path.name == "model" and (path.parent / RunNotes.FILE).exists() else path


def _read(name: str, folder: Path) -> Run:
    notes = RunNotes.load(folder)
    settings = {f"{section}.{key}": value for section, keys in notes.config.items() for key, value in keys.items()}
    result = Result.load(folder) if (folder / Result.FILE).exists() else None
    history = list(read_history(folder / "metrics.jsonl"))
    return Run(printable(name), folder, notes.data_checksum, settings, history, result)
