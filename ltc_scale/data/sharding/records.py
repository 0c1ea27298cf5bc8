"""One sample as its blocks of a WebDataset tar. Workers make these, which leaves the parent only the writing."""

import tarfile
import zlib
from typing import NamedTuple

from ltc_scale.data.images import UnreadableImageError, image_to_store
from ltc_scale.data.manifest import UNLABELLED
from ltc_scale.data.sharding.catalogue import Sample, printable

IMAGE_OFFSET = tarfile.BLOCKSIZE
"""The image is a record's first member, so only its header comes before it."""
END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)


class Record(NamedTuple):
    stamp: bytes
    blocks: bytes
    image_size: int
    image_crc32: int


class Refusal(NamedTuple):
    stamp: bytes
    reason: str


def make_record(numbered: tuple[int, Sample], shorter_side: int) -> Record | Refusal:
    position, sample = numbered
    content = None
    try:
        content = sample.file.read()
        image = image_to_store(content, shorter_side)
    except UnreadableImageError as error:
        return Refusal(_stamp(sample, content), str(error))
    # Keys are numbers, so no name that a user chose reaches the tar's headers.
    members = {image.extension: image.content, "txt": printable(sample.file.path).encode()}
    if sample.label != UNLABELLED:
        members["cls"] = b"%d" % sample.label
    blocks = b"".join(_member(f"{position:09d}.{extension}", data) for extension, data in members.items())
    return Record(_stamp(sample, content), blocks, len(image.content), zlib.crc32(image.content))


def read_stamp(sample: Sample) -> bytes:
    """All of a sample that its record depends on, found without decoding it."""
    try:
        return _stamp(sample, sample.file.read())
    except UnreadableImageError:
        return _stamp(sample, None)


def _stamp(sample: Sample, content: bytes | None) -> bytes:
    return ascii((sample.file.path, sample.label, content and (len(content), zlib.crc32(content)))).encode()


def _member(name: str, data: bytes) -> bytes:
    header = tarfile.TarInfo(name)
    header.size = len(data)
    return header.tobuf(tarfile.USTAR_FORMAT) + data + bytes(-len(data) % tarfile.BLOCKSIZE)
