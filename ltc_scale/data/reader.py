"""Random access to a split's encoded images, each checked as it is read."""

import os
import tarfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ltc_scale.data.manifest import UNLABELLED, Manifest
from ltc_scale.data.task import damaged, read_index
from ltc_scale.images.cleaning import image_digest


@dataclass(frozen=True)
class ImageSet:
    """Some or all of the images of one split."""

    tars: list[Path]
    index: np.ndarray

    def __len__(self) -> int:
        return len(self.index)

    @property
    def labels(self) -> np.ndarray:
        return self.index["label"]

    def select(self, rows: slice | np.ndarray) -> "ImageSet":
        return replace(self, index=self.index[rows])

    def rows_of(self, others: "ImageSet") -> np.ndarray | None:
        """Where `others` lie among these; None unless all do."""
        own, wanted = (each.index["shard"].astype(np.uint64) << 40 | each.index["offset"] for each in (self, others))
        rows = np.searchsorted(own, wanted)
        return rows if self.tars == others.tars and (rows < len(own)).all() and (own[rows] == wanted).all() else None

    def first_of_each_class(self, most: int | None) -> "ImageSet":
        order = np.argsort(self.labels, kind="stable")
        place_in_class = np.arange(len(self)) - np.searchsorted(self.labels[order], self.labels[order])
        return self.select(np.sort(order[place_in_class < (most or len(self))]))

    def digests(self) -> list[bytes]:
        return [
            image_digest(image) for start in range(0, len(self), 256) for image in self.read(slice(start, start + 256))
        ]

    def labelled(self) -> "ImageSet":
        return self.select(self.labels != UNLABELLED)

    def relabelled(self, numbers: np.ndarray) -> "ImageSet":
        """`numbers` has a new label for each old one."""
        index = self.index.copy()
        index["label"] = np.append(numbers, UNLABELLED)[self.labels]
        return replace(self, index=index)

    def is_among(self, others: Iterable["ImageSet"]) -> np.ndarray:
        """For each image, whether one of the others has the same bytes. Only those that might are read."""
        found = np.zeros(len(self), bool)
        for other in others:
            own, theirs = (each.index["size"].astype(np.uint64) << 32 | each.index["crc32"] for each in (self, other))
            suspects, digests = np.isin(own, theirs), set(other.select(np.isin(theirs, own)).digests())
            found[suspects] |= np.array([digest in digests for digest in self.select(suspects).digests()], bool)
        return found

    def with_only_labels(self, labels: Mapping[int, int]) -> "ImageSet":
        """By row."""
        index = self.index.copy()
        index["label"] = UNLABELLED
        index["label"][list(labels)] = list(labels.values())
        return replace(self, index=index)

    def paths(self) -> list[str]:
        """As `shard` recorded them, each in the tar's member that follows its image."""
        paths = []
        for shard, offset, size, *_ in self.index.tolist():
            start = offset + size + -size % tarfile.BLOCKSIZE
            with self.tars[shard].open("rb", buffering=0) as file:
                block = os.pread(file.fileno(), tarfile.BLOCKSIZE, start)
                try:
                    length = tarfile.TarInfo.frombuf(block, "ascii", "replace").size
                    paths.append(os.pread(file.fileno(), length, start + len(block)).decode())
                except (tarfile.HeaderError, UnicodeDecodeError):
                    raise damaged(self.tars[shard], f"is cut off or changed at byte {start:,}") from None
        return paths

    def read(self, rows: slice | np.ndarray) -> list[bytes]:
        images, files = [], {}
        try:
            for shard, offset, size, _, crc32 in self.index[rows].tolist():
                if shard not in files:
                    files[shard] = os.open(self.tars[shard], os.O_RDONLY)
                images.append(os.pread(files[shard], size, offset))
                if zlib.crc32(images[-1]) != crc32:
                    raise damaged(self.tars[shard], f"is cut off or changed at byte {offset:,}")
        except OSError as error:
            raise damaged(self.tars[shard], f"cannot be read ({error.strerror})") from None
        finally:
            for file in files.values():
                os.close(file)
        return images


def open_split(folder: Path, manifest: Manifest, domain: str, split: str) -> ImageSet:
    stored = manifest.splits[domain][split]
    return ImageSet([folder / tar.path for tar in stored.shards], read_index(folder, stored))


def open_splits(folder: Path, manifest: Manifest, domain: str) -> list[ImageSet]:
    """The train split first."""
    return [open_split(folder, manifest, domain, name) for name in ("train", "test") if name in manifest.splits[domain]]


def joined(first: ImageSet, *others: ImageSet) -> ImageSet:
    for other in others:
        index = other.index.copy()
        index["shard"] += len(first.tars)
        first = ImageSet([*first.tars, *other.tars], np.concatenate([first.index, index]))
    return first


def scoring_split(manifest: Manifest, domain: str) -> str:
    """Without a test split, the convention is to adapt on the whole target and to score on it."""
    return "test" if "test" in manifest.splits[domain] else "train"
