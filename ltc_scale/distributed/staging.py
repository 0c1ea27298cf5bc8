"""Copying a task's shards to a node's own disk, once for all ranks and jobs on that node."""

import hashlib
import os
import shutil
import socket
from dataclasses import replace
from pathlib import Path

from ltc_scale.data.manifest import StoredFile
from ltc_scale.data.task import Task, damaged
from ltc_scale.errors import note
from ltc_scale.locking import FolderLock
from ltc_scale.storage import DamagedError, write_whole

SPARE_BYTES = 2**30
"""Left free for the node's other users."""


def stage(task: Task, scratch: Path) -> Task:
    """The task as read from `scratch`. If the shards do not fit there, the task as it was."""
    folder = _copy_folder(task, scratch)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise OSError(f"{folder} belongs to another user")
        with FolderLock(folder / ".lock"):
            _copy_missing(task, folder)
    except OSError as error:
        note(
            f"Warning: {socket.gethostname()} reads the shards from {task.folder}, since they could not be staged: "
            f"{error}. Set data.stage to a larger local disk, or to null."
        )
        return task
    return replace(task, folder=folder)


def discard_damaged_copy(error: DamagedError, task: Task, scratch: Path | None) -> DamagedError:
    """Or every later job on this node would reuse it. Returns the error that the user should see."""
    if not (scratch and error.path and error.path.parent == _copy_folder(task, scratch)):
        return error
    error.path.unlink(missing_ok=True)
    return DamagedError(
        f"The staged shard {error.path} on {socket.gethostname()} was damaged. The same command copies it afresh."
    )


def _copy_folder(task: Task, scratch: Path) -> Path:
    return scratch.expanduser() / f"ltc-scale-{os.getuid()}-{task.manifest.checksum()[:16]}"


def _copy_missing(task: Task, folder: Path) -> None:
    splits = [split for domain in task.domains for split in task.manifest.splits[domain].values()]
    missing = [file for split in splits for file in (split.index, *split.shards) if not _is_staged(file, folder)]
    if not missing:
        return
    needed, free = sum(file.bytes for file in missing), shutil.disk_usage(folder).free
    if needed + SPARE_BYTES > free:
        raise OSError(f"they take {needed / 1e9:.1f} GB and {folder.parent} has {free / 1e9:.1f} GB free")
    print(f"Staging {needed / 1e6:,.0f} MB of shards to {folder} on {socket.gethostname()}.", flush=True)
    for file in missing:
        content = (task.folder / file.path).read_bytes()
        if hashlib.sha256(content).hexdigest() != file.sha256:
            raise damaged(task.folder / file.path, "is cut off or changed")
        write_whole(folder / Path(file.path).name, content)


def _is_staged(file: StoredFile, folder: Path) -> bool:
    return (folder / file.path).is_file() and (folder / file.path).stat().st_size == file.bytes
