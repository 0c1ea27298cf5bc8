"""Random access to the encoded images of a split, each checked as it is read."""

import hashlib
import io
import os
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ltc_scale.data.manifest import UNLABELLED, Manifest
from ltc_scale.data.task import damaged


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

    def labelled(self) -> "ImageSet":
        return self.select(self.labels != UNLABELLED)

    def without_labels(self) -> "ImageSet":
        index = self.index.copy()
        index["label"] = UNLABELLED
        return replace(self, index=index)

    def read(self, rows: np.ndarray) -> list[bytes]:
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
    content = (folder / stored.index.path).read_bytes()
    if hashlib.sha256(content).hexdigest() != stored.index.sha256:
        raise damaged(folder / stored.index.path, "is changed")
    return ImageSet([folder / tar.path for tar in stored.shards], np.load(io.BytesIO(content), allow_pickle=False))


def scoring_split(manifest: Manifest, domain: str) -> str:
    """Without a test split, the convention is to adapt on the whole target and to score on it."""
    return "test" if "test" in manifest.splits[domain] else "train"
