"""Writing one split's tars and index, from the start or from where an earlier run stopped.

Workers turn samples into blocks of a tar, which leaves the parent only the writing.
"""

import hashlib
import io
import os
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ltc_scale.data.manifest import INDEX_FIELDS, UNLABELLED, Split, StoredFile
from ltc_scale.data.sharding.catalogue import Sample
from ltc_scale.data.sharding.output import FinishedTar, describe, is_intact
from ltc_scale.data.sharding.ranges import UnmeasuredError
from ltc_scale.images import FULL_RANGES, PixelRanges
from ltc_scale.images.cleaning import Treatment, UnreadableImageError, image_to_store, treatment_of
from ltc_scale.images.workers import Workers
from ltc_scale.storage import replacing, write_whole
from ltc_scale.text import printable

IMAGE_OFFSET = tarfile.BLOCKSIZE
"""The image is a record's first member, so only its header comes before it."""
END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)
TAR_BYTES = 64_000_000
TAR_IMAGES = 2000


class TarRecord(NamedTuple):
    stamp: bytes
    blocks: bytes
    image_size: int
    image_crc32: int


class Refusal(NamedTuple):
    stamp: bytes
    reason: str


class Job(NamedTuple):
    position: int
    sample: Sample
    domain: str
    ranges: PixelRanges | None
    """None until the domain is measured."""


def make_record(job: Job, shorter_side: int) -> TarRecord | Refusal:
    position, sample, content = job.position, job.sample, None
    try:
        content = sample.file.read()
        image = image_to_store(content, shorter_side, job.ranges)
    except UnreadableImageError as error:
        return Refusal(_stamp(job, content, Treatment()), str(error))
    # Keys are numbers, so no name that a user chose reaches the tar's headers.
    members = {image.extension: image.content, "txt": printable(sample.file.path).encode()}
    if sample.label != UNLABELLED:
        members["cls"] = b"%d" % sample.label
    blocks = b"".join(_member(f"{position:09d}.{extension}", data) for extension, data in members.items())
    return TarRecord(_stamp(job, content, image.treatment), blocks, len(image.content), zlib.crc32(image.content))


def read_stamp(job: Job) -> bytes:
    """All of a sample that its record depends on, found without making the record."""
    content, treatment = None, Treatment()
    with suppress(UnreadableImageError):
        content = job.sample.file.read()
        treatment = treatment_of(content, job.ranges)
    return _stamp(job, content, treatment)


def _stamp(job: Job, content: bytes | None, treatment: Treatment) -> bytes:
    if treatment.pixel_range and job.ranges is None:
        raise UnmeasuredError(job.domain)
    stamp = ascii((job.sample.file.path, job.sample.label, content and (len(content), zlib.crc32(content))))
    # Journals hold digests of stamps, so a stamp changes only where the stored image does.
    is_usual = not treatment.on_black and treatment.pixel_range in (None, *FULL_RANGES.values())
    return (stamp if is_usual else f"{stamp}{tuple(treatment)}").encode()


def _member(name: str, data: bytes) -> bytes:
    header = tarfile.TarInfo(name)
    header.size = len(data)
    return header.tobuf(tarfile.USTAR_FORMAT) + data + bytes(-len(data) % tarfile.BLOCKSIZE)


class SplitWriter:
    def __init__(
        self,
        out: Path,
        stem: str,
        domain: str,
        samples: list[Sample],
        shorter_side: int,
        ranges: dict[str, PixelRanges],
    ) -> None:
        """`ranges` are by domain, and are filled in as domains are measured."""
        self.out, self.stem, self.domain, self.samples = out, stem, domain, samples
        self.shorter_side, self.ranges = shorter_side, ranges
        self.tars: list[FinishedTar] = []
        self.rows: list[np.ndarray] = []

    @property
    def done(self) -> int:
        return self.tars[-1].stop if self.tars else 0

    def take_over(
        self, earlier: list[FinishedTar], workers: Workers, advance: Callable[[int], object]
    ) -> list[FinishedTar]:
        """Returns the leading tars that these samples would give again, and keeps them up to the first damaged one."""
        self.tars, self.rows = [], []
        stamps = workers.map(read_stamp, self.remaining())
        unchanged: list[FinishedTar] = []
        for tar in earlier:
            count = tar.stop - (unchanged[-1].stop if unchanged else 0)
            if self._source_digest(islice(stamps, count)) != tar.source_digest:
                break
            if len(self.tars) == len(unchanged) and is_intact(self.out, tar.file):
                self.rows.append(self._rows_of(tar))
                self.tars.append(tar)
            unchanged.append(tar)
            advance(count)
        return unchanged

    def remaining(self) -> Iterator[Job]:
        numbered = islice(enumerate(self.samples), self.done, None)
        return (Job(position, sample, self.domain, self.ranges.get(self.domain)) for position, sample in numbered)

    def write(self, results: Iterator[TarRecord | Refusal], advance: Callable[[int], object]) -> Iterator[None]:
        """Take the results for the remaining samples, yielding after each tar so that the caller can note it."""
        while self.done < len(self.samples):
            self._write_tar(islice(results, len(self.samples) - self.done), advance)
            yield

    def finish(self) -> Split:
        """Write the index. Returns the split's part of the manifest."""
        index = np.concatenate(self.rows)
        buffer = io.BytesIO()
        np.save(buffer, index, allow_pickle=False)
        path = self.out / f"{self.stem}.npy"
        if not path.exists() or path.read_bytes() != buffer.getvalue():
            write_whole(path, buffer.getvalue())
        shards = [tar.file for tar, rows in zip(self.tars, self.rows, strict=True) if len(rows)]
        labelled = int((index["label"] != UNLABELLED).sum())
        return Split(images=len(index), labelled=labelled, index=describe(path), shards=shards)

    def _write_tar(self, results: Iterator[TarRecord | Refusal], advance: Callable[[int], object]) -> None:
        path = self.out / f"{self.stem}-{len(self.tars):05d}.tar"
        rows, stamps, unreadable = [], [], []
        checksum = hashlib.sha256()
        with replacing(path) as file:
            for position, result in enumerate(results, self.done):
                sample = self.samples[position]
                stamps.append(result.stamp)
                advance(1)
                if isinstance(result, Refusal):
                    unreadable.append((printable(sample.file.path), printable(result.reason)))
                    continue
                offset = file.tell() + IMAGE_OFFSET
                rows.append((len(self.tars), offset, result.image_size, sample.label, result.image_crc32))
                file.write(result.blocks)
                checksum.update(result.blocks)
                if len(rows) == TAR_IMAGES or file.tell() >= TAR_BYTES:
                    break
            file.write(END_OF_TAR)
            checksum.update(END_OF_TAR)
            stored = StoredFile(path=path.name, bytes=file.tell(), sha256=checksum.hexdigest())
        stop, digest = self.done + len(stamps), self._source_digest(stamps)
        self.rows.append(np.array(rows, INDEX_FIELDS))
        self.tars.append(FinishedTar(file=stored, stop=stop, source_digest=digest, unreadable=unreadable))

    def _rows_of(self, tar: FinishedTar) -> np.ndarray:
        rows = []
        with (self.out / tar.file.path).open("rb") as file, tarfile.open(fileobj=file) as archive:
            for member in archive.getmembers():
                key, extension = member.name.split(".")
                if extension in ("jpg", "png"):
                    crc32 = zlib.crc32(os.pread(file.fileno(), member.size, member.offset_data))
                    rows.append((len(self.tars), member.offset_data, member.size, self.samples[int(key)].label, crc32))
        return np.array(rows, INDEX_FIELDS)

    def _source_digest(self, stamps: Iterable[bytes]) -> str:
        return hashlib.sha256(b"%d %d" % (self.shorter_side, len(self.samples)) + b"".join(stamps)).hexdigest()
