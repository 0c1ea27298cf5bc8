"""The sweep's folder: whose it is, and the configuration of each run in it."""

from pathlib import Path

from ltc_scale.errors import UserError
from ltc_scale.locking import FolderLock
from ltc_scale.storage import write_json
from ltc_scale.sweep.plan import Run


def adopt(out: Path) -> None:
    """Mark the folder as a sweep's, unless it holds files of the user's that a table might replace."""
    if out.is_dir() and any(out.iterdir()) and not (out / ".sweep").exists():
        raise UserError(f"{out} holds files that are not a sweep's. Give a new folder as --out.")
    out.mkdir(parents=True, exist_ok=True)
    (out / ".sweep").touch()


def locked(out: Path) -> FolderLock:
    return FolderLock(out / ".lock", f"Another sweep is training in {out}. Wait for it to end, or give another --out.")


def write_configs(runs: list[Run]) -> None:
    """Whole, so that a run which waits in a queue is not changed by an edit to its base."""
    for run in runs:
        run.folder.parent.mkdir(exist_ok=True)
        write_json(run.config_file, run.config.model_dump(mode="json"))
