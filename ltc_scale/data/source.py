"""Where the training loop gets its batches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from ltc_scale.data.augmentation import Augmentation, augmented_views, draws
from ltc_scale.data.pipeline import Encoded, Loader
from ltc_scale.data.reader import ImageSet
from ltc_scale.data.sampler import domain_samplers
from ltc_scale.method.batch import Batch, Layout


class Source(Protocol):
    layout: Layout

    def training(self, positions: range) -> Iterator[Batch]:
        """A batch for each position in the domains' sequences of images."""

    def whole(self, images: ImageSet) -> Iterator[Tensor]:
        """The inputs for these images, in order and with no augmentation, some at a time."""


class Taught(NamedTuple):
    """Labels for the target's rows that stand in for their own, up to a position."""

    labels: np.ndarray
    until: int


class ImageSource:
    """Augmented images from shards, the same number from each domain."""

    def __init__(
        self, domains: Sequence[ImageSet], layout: Layout, loader: Loader, augmentation: Augmentation, seed: int
    ) -> None:
        self.layout, self.loader, self.augmentation, self.seed = layout, loader, augmentation, seed
        self.domains = domains[: layout.images.stop // layout.size]
        self.samplers = domain_samplers(self.domains, layout, seed)
        self.taught = Taught(self.domains[-1].labels, 0)
        self.image_of_row = np.array(layout.image_of_row(), np.int32)
        chances = {"weak": 0.0, "strong": 1.0, "mixed": augmentation.strong_share}
        self.strong_chance = np.array([chances[view] for view in layout.views()])

    def training(self, positions: range) -> Iterator[Batch]:
        for images, labels in self.loader.batches(self.read, positions, self.layout.rows, augment=True):
            yield Batch(images, labels, self.layout)

    def whole(self, images: ImageSet) -> Iterator[Tensor]:
        return self.loader.whole(images, self.layout.rows)

    def draw_sources_by(self, shares: Sequence[float]) -> None:
        """Of the classes; none for the sources' own. It holds for the batches of later calls to `training`."""
        self.samplers = domain_samplers(self.domains, self.layout, self.seed, shares)

    def read(self, position: int) -> Encoded:
        """The images at `position` and after it, in the sequence of every domain."""
        images, labels, uniform = [], [], []
        for number, (domain, sampler) in enumerate(zip(self.domains, self.samplers, strict=True)):
            rows = sampler.rows(position, self.layout.size)
            images += domain.read(rows)
            is_taught = number == self.layout.domains - 1 and position < self.taught.until
            labels.append((self.taught.labels if is_taught else domain.labels)[rows])
            uniform.append(draws(self.seed, number, position, self.layout.size))
        shown = self.image_of_row
        views = augmented_views(np.concatenate(uniform)[shown], self.strong_chance, self.loader.side, self.augmentation)
        return Encoded(images, np.concatenate(labels)[shown], shown, views)
