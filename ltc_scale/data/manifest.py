"""The shard format's manifest and index; shards/README.md describes both."""

import hashlib
from typing import ClassVar

from pydantic import BaseModel

from ltc_scale.images import FULL_RANGES, PixelRanges
from ltc_scale.storage import Document

UNLABELLED = -1

# One row per image, in the order of the tars. `offset`, `size` and `crc32` are those of the encoded image's bytes.
INDEX_FIELDS = [("shard", "<u4"), ("offset", "<u8"), ("size", "<u4"), ("label", "<i4"), ("crc32", "<u4")]


class StoredFile(BaseModel):
    path: str
    bytes: int
    sha256: str


class Split(BaseModel):
    images: int
    labelled: int
    index: StoredFile
    shards: list[StoredFile]


class Manifest(Document):
    FILE: ClassVar[str] = "manifest.json"
    KIND: ClassVar[str] = "shard"

    format_version: int = 2
    classes: list[str]
    domains: list[str]
    splits: dict[str, dict[str, Split]]
    """By domain, then by 'train' or 'test'. Every domain has 'train'."""
    shorter_side: int
    """Images were reduced until their shorter side was at most this."""
    pixel_ranges: dict[str, PixelRanges] = {}  # noqa: RUF012
    """By domain, for those with images of more than 8 bits."""

    def ranges_of(self, domain: str) -> PixelRanges:
        """The values that became black and white in this domain's deep images: the `ranges` that cleaning takes."""
        return FULL_RANGES if self.format_version == 1 else self.pixel_ranges.get(domain, {})

    def checksum(self) -> str:
        """Names the data: it covers every tar and index through their own checksums, and no path outside."""
        files = [
            file.sha256
            for domain in self.domains
            for _, split in sorted(self.splits[domain].items())
            for file in (split.index, *split.shards)
        ]
        return hashlib.sha256("\0".join([*self.classes, *self.domains, *files]).encode()).hexdigest()
