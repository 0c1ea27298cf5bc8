"""The output folder: whose it is, and the journal from which an interrupted run goes on."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel

from ltc_scale.data.manifest import Manifest, StoredFile
from ltc_scale.errors import UserError
from ltc_scale.images.finding import is_junk
from ltc_scale.locking import FolderLock
from ltc_scale.storage import Document, file_sha256
from ltc_scale.text import safe_name

DOWNLOADS = "downloads"
_LOCK = ".ltc-scale-shard.lock"
_SPLIT_FILE = re.compile(r"\.?\d{2,}-[\w-]*-(train|test)(-\d{5,}\.tar|\.npy)(\.partial)?")


class FinishedTar(BaseModel):
    file: StoredFile
    stop: int
    """How many of the split's samples, readable or not, lie in this tar and those before it."""
    source_digest: str
    unreadable: list[tuple[str, str]]
    """Path and reason."""


class Journal(Document):
    FILE: ClassVar[str] = "journal.json"
    KIND: ClassVar[str] = "shard journal"

    format_version: int = 1
    tars: dict[str, list[FinishedTar]] = {}  # noqa: RUF012
    """By the stem of each split's file names."""


def are_shard_files(names: Collection[str]) -> bool:
    return _LOCK in names or (Manifest.FILE in names and any(map(_SPLIT_FILE.fullmatch, names)))


def refuse_foreign(out: Path) -> None:
    """The lock file is the first thing written, so it marks a folder as ours."""
    if not out.exists() or (out / _LOCK).exists():
        return
    if not out.is_dir():
        raise UserError(f"{out} is a file. Give a new or empty folder for the shards.")
    if (out / Journal.FILE).exists() and (out / Manifest.FILE).exists():
        Manifest.load(out)  # A copy that left hidden files behind.
    elif any(not is_junk(child.name) and child.name != "lost+found" for child in out.iterdir()):
        raise UserError(f"{out} holds files that `ltc-scale shard` did not make. Give a new or empty folder.")


def claimed(out: Path) -> FolderLock:
    """Make `out` ours, and keep any other run from writing there."""
    refuse_foreign(out)
    out.mkdir(parents=True, exist_ok=True)
    return FolderLock(
        out / _LOCK, f"Another `ltc-scale shard` is writing to {out}. Wait for it, or give another folder."
    )


def split_stem(domain_number: int, domain: str, split: str) -> str:
    """Safe in any file system and shell. The number keeps apart domains whose names reduce to the same."""
    return f"{domain_number:02d}-{safe_name(domain, '[^A-Za-z0-9_-]', 40)}-{split}"


def describe(path: Path) -> StoredFile:
    return StoredFile(path=path.name, sha256=file_sha256(path), bytes=path.stat().st_size)


def is_intact(out: Path, file: StoredFile) -> bool:
    return (out / file.path).is_file() and describe(out / file.path) == file


def remove_leftovers(out: Path, manifest: Manifest) -> None:
    """Delete the tars and indexes that an earlier run wrote for a source that has changed since."""
    splits = [split for by_name in manifest.splits.values() for split in by_name.values()]
    wanted = {file.path for split in splits for file in (split.index, *split.shards)}
    for path in out.iterdir():
        if _SPLIT_FILE.fullmatch(path.name) and path.name not in wanted:
            path.unlink()
