"""Random access to a split's encoded images, each checked as it is read, and which of them train or score."""

import hashlib
import io
import os
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ltc_scale.data.manifest import UNLABELLED, Manifest
from ltc_scale.data.task import Task, damaged
from ltc_scale.errors import UserError

MAX_HELD_OUT = 1000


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


class Roles(NamedTuple):
    """By domain, in the task's order."""

    training: list[ImageSet]
    scoring: list[ImageSet]


def assign_roles(task: Task, holdout: float, *, reveal_target: bool = False) -> Roles:
    """The target's training images lose their labels here, so nothing downstream can read them."""
    roles = Roles([], [])
    for domain in task.domains:
        train = open_split(task.folder, task.manifest, domain, "train")
        split = scoring_split(task.manifest, domain)
        scoring = open_split(task.folder, task.manifest, domain, split) if split == "test" else train
        if domain == task.target:
            train = train.labelled() if reveal_target else train.without_labels()
        elif split == "test":
            train, scoring = train.labelled(), scoring.labelled()
        else:
            # Shards are shuffled, so their tail is a fair sample.
            train = train.labelled()
            kept = len(train) - min(MAX_HELD_OUT, int(holdout * len(train)))
            train, scoring = train.select(slice(kept)), train.select(slice(kept, None))
        if not len(train):
            raise UserError(f"'{domain}' has no images that this method can train on. Choose another method or domain.")
        roles.training.append(train)
        roles.scoring.append(scoring)
    return roles
