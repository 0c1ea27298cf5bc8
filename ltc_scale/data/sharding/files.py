"""Where an image's bytes are: on disk, in a zip, within a larger file, or in memory."""

import io
import os
import zipfile
import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from ltc_scale.errors import UserError
from ltc_scale.images.cleaning import UnreadableImageError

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
        try:
            archive = _open_archive(self.archive, os.getpid())
            size = archive.getinfo(self.member).file_size
            _refuse_oversized(size)
            with archive.open(self.member) as member:
                return member.read(size)
        except KeyError:
            raise UnreadableImageError(f"not in {self.archive.name}") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
            raise UnreadableImageError(f"cannot be taken from {self.archive.name}: {error}") from None


@dataclass(frozen=True, slots=True)
class Stretch:
    """Part of a larger file, such as a tar."""

    container: Path
    offset: int
    size: int
    path: str

    def read(self) -> bytes:
        _refuse_oversized(self.size)
        if not self.size:
            raise UnreadableImageError("it holds no image")
        with self.container.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), self.size, self.offset)


@dataclass(frozen=True, slots=True)
class MemoryFile:
    content: bytes
    path: str

    def read(self) -> bytes:
        return self.content


@dataclass(frozen=True, slots=True)
class PixelArray:
    pixels: np.ndarray
    """uint8, (height, width) or (height, width, 3). It is encoded when read, so by a worker."""
    path: str

    def read(self) -> bytes:
        buffer = io.BytesIO()
        Image.fromarray(self.pixels).save(buffer, "PNG")
        return buffer.getvalue()


ImageFile = DiskFile | ZipMember | Stretch | MemoryFile | PixelArray


def member_names(archive: Path) -> list[str]:
    try:
        with zipfile.ZipFile(archive) as opened:
            return [member.filename for member in opened.infolist() if not member.is_dir()]
    except zipfile.BadZipFile:
        raise UserError(f"{archive} is cut off or is not a zip. Fetch it again, or unpack it.") from None


@lru_cache(maxsize=1)
def _open_archive(path: Path, process: int) -> zipfile.ZipFile:
    """One for each process: a handle inherited through fork would share its position."""
    return zipfile.ZipFile(path)


def _refuse_oversized(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UnreadableImageError(f"over the limit of {MAX_FILE_BYTES // 2**20} MiB a file")
