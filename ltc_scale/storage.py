"""Stored documents: each carries a format version and appears on disk only when whole."""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Self

from pydantic import BaseModel

from ltc_scale.errors import UserError


class DamagedError(UserError):
    """A stored file is cut off, changed or missing."""

    def __init__(self, message: str, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Replace `path` so that a reader, or a crash, sees the old content or the new and nothing between."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_json(path: Path, value: Any) -> None:
    write_whole(path, json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n")


class Document(BaseModel):
    """A JSON file in a folder. Subclasses give `format_version` a default, the newest that they read."""

    FILE: ClassVar[str]
    KIND: ClassVar[str]

    format_version: int

    def save(self, folder: Path) -> None:
        write_json(folder / self.FILE, self.model_dump(mode="json"))

    @classmethod
    def migrated(cls, content: dict[str, Any]) -> dict[str, Any]:
        """Content of any version, as the newest would hold it. New fields with the right default need nothing."""
        return content

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / cls.FILE
        newest = cls.model_fields["format_version"].default
        try:
            content = json.loads(path.read_bytes())
            if content["format_version"] > newest:
                raise UserError(
                    f"{path} is in {cls.KIND} format version {content['format_version']}, and this release reads up to "
                    f"version {newest}. Upgrade ltc-scale."
                )
            return cls.model_validate(cls.migrated(content))
        except (FileNotFoundError, NotADirectoryError):
            raise DamagedError(f"{folder} is not a {cls.KIND} folder: it has no {cls.FILE}. Check the path.") from None
        except (ValueError, KeyError, TypeError):
            raise DamagedError(f"{path} is damaged or is not ltc-scale's. Restore it from a copy.") from None


def cache_folder(*parts: str) -> Path:
    """For what can be made again. Under a home that cannot be written, as on some clusters, a temporary folder."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ltc-scale", *parts)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else _temporary_cache(*parts)


@cache
def _temporary_cache(*parts: str) -> Path:
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="ltc-scale-"), ignore_errors=True)
    return Path(folder)
