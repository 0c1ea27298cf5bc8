"""Where the training loop gets its batches."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np
from torch import Tensor

from ltc_scale.data.augmentation import Augmentation, augmented_views, draws
from ltc_scale.data.pipeline import Encoded, Loader
from ltc_scale.data.reader import ImageSet
from ltc_scale.method.batch import Batch, Layout

WINDOW = 4
"""Images are shuffled within so many tars at a time, which keeps reads local."""


class Source(Protocol):
    layout: Layout

    def training(self, positions: range) -> Iterator[Batch]:
        """A batch for each position in the domains' sequences of images."""

    def whole(self, images: ImageSet) -> Iterator[Tensor]:
        """The inputs for these images, in order and with no augmentation, some at a time."""


class ImageSource:
    """Augmented images from shards, the same number from each domain."""

    def __init__(
        self, domains: Sequence[ImageSet], layout: Layout, loader: Loader, augmentation: Augmentation, seed: int
    ) -> None:
        self.layout, self.loader, self.augmentation, self.seed = layout, loader, augmentation, seed
        self.domains = domains[: layout.images.stop // layout.size]
        self.samplers = [Sampler(images.index["shard"], seed, number) for number, images in enumerate(self.domains)]
        self.image_of_row = np.array(layout.image_of_row(), np.int32)
        chances = {"weak": 0.0, "strong": 1.0, "mixed": augmentation.strong_share}
        self.strong_chance = np.array([chances[view] for view in layout.views()])

    def training(self, positions: range) -> Iterator[Batch]:
        for images, labels in self.loader.batches(self.read, positions, self.layout.rows, augment=True):
            yield Batch(images, labels, self.layout)

    def whole(self, images: ImageSet) -> Iterator[Tensor]:
        return self.loader.whole(images, self.layout.rows)

    def read(self, position: int) -> Encoded:
        """The images at `position` and after it, in the sequence of every domain."""
        images, labels, uniform = [], [], []
        for number, (domain, sampler) in enumerate(zip(self.domains, self.samplers, strict=True)):
            rows = sampler.rows(position, self.layout.size)
            images += domain.read(rows)
            labels.append(domain.labels[rows])
            uniform.append(draws(self.seed, number, position, self.layout.size))
        shown = self.image_of_row
        views = augmented_views(np.concatenate(uniform)[shown], self.strong_chance, self.loader.side, self.augmentation)
        return Encoded(images, np.concatenate(labels)[shown], shown, views)


class Sampler:
    """An endless sequence of one domain's rows: pass after pass, each a permutation of them all.

    It is a pure function of seed, domain and position, so there is no state to lose or to share."""

    def __init__(self, shard_of_row: np.ndarray, seed: int, domain: int) -> None:
        self.shard_of_row, self.seed, self.domain = shard_of_row, seed, domain
        self.order = lru_cache(maxsize=2)(self._order)

    def rows(self, position: int, count: int) -> np.ndarray:
        parts = []
        while count:
            number, start = divmod(position, len(self.shard_of_row))
            parts.append(self.order(number)[start : start + count])
            position, count = position + len(parts[-1]), count - len(parts[-1])
        return np.concatenate(parts)

    def _order(self, pass_number: int) -> np.ndarray:
        generator = np.random.default_rng([self.seed, self.domain, pass_number])
        window_of_shard = generator.permutation(int(self.shard_of_row.max()) + 1) // WINDOW
        shuffled = generator.permutation(len(self.shard_of_row))
        # A stable sort of 16-bit keys is a radix sort, so a pass starts without a pause.
        return shuffled[np.argsort(window_of_shard.astype(np.uint16)[self.shard_of_row[shuffled]], kind="stable")]
