"""Where an image's bytes are: on disk, in a zip, or in memory."""

import zipfile
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ltc_scale.data.images import UnreadableImageError

MAX_FILE_BYTES = 2**29


@dataclass(frozen=True, slots=True)
class DiskFile:
    folder: Path
    path: str
    """As the user knows it: it orders the images, is stored beside each, and appears in messages."""

    def read(self) -> bytes:
        file = self.folder / self.path
        try:
            _refuse_oversized(file.stat().st_size)
            if not file.is_file():
                raise UnreadableImageError("not a file")
            return file.read_bytes()
        except OSError as error:
            raise UnreadableImageError(error.strerror) from None


@dataclass(frozen=True, slots=True)
class ZipMember:
    archive: Path
    member: str
    path: str

    def read(self) -> bytes:
        archive = _open_archive(self.archive)
        _refuse_oversized(archive.getinfo(self.member).file_size)
        try:
            return archive.read(self.member)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
            raise UnreadableImageError(f"cannot be taken from {self.archive.name}: {error}") from None


@dataclass(frozen=True, slots=True)
class MemoryFile:
    content: bytes
    path: str

    def read(self) -> bytes:
        return self.content


ImageFile = DiskFile | ZipMember | MemoryFile


@cache
def _open_archive(path: Path) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


def _refuse_oversized(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UnreadableImageError(f"over the limit of {MAX_FILE_BYTES // 2**20} MiB a file")
