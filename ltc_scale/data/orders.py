"""What a batch is to hold: encoded images, and how each view is made from them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ltc_scale.data.augmentation import Views, augmented_views, draws
from ltc_scale.data.reader import ImageSet
from ltc_scale.data.sampler import Sampler


class Order(NamedTuple):
    images: list[bytes]
    labels: np.ndarray
    image_of_view: np.ndarray | None = None
    """An image is decoded once, however many views show it. They share the crop of its first view."""
    views: Views | None = None


class BalancedOrders:
    """Training batches: the same number of images from each domain, the sources first and the target last."""

    def __init__(
        self,
        domains: Sequence[ImageSet],
        *,
        per_domain: int,
        target_views: int,
        target_labels: bool,
        strong_sources: float,
        side: int,
        mirror: bool,
        seed: int,
        smallest_crop: float,
    ) -> None:
        self.domains = domains if target_views else domains[:-1]
        self.per_domain, self.side, self.mirror, self.seed = per_domain, side, mirror, seed
        self.smallest_crop = smallest_crop
        self.samplers = [Sampler(images.index["shard"], seed, number) for number, images in enumerate(self.domains)]
        self.labelled = per_domain * (len(domains) - (not target_labels))
        # A target with one view is augmented as the sources are, so that BatchNorm treats all domains alike.
        target_shares = [0.0, 1.0] if target_views == 2 else [strong_sources] * target_views
        self.strong_share = np.repeat([strong_sources] * (len(domains) - 1) + target_shares, per_domain)
        self.image_count, self.view_count = per_domain * len(self.domains), len(self.strong_share)
        slots = np.arange(self.view_count, dtype=np.int32)
        self.image_of_view = np.where(slots < self.image_count, slots, slots - per_domain)

    def at(self, position: int) -> Order:
        """The images at `position` and after it, in the sequence of every domain."""
        images, labels, uniform = [], [], []
        for number, (domain, sampler) in enumerate(zip(self.domains, self.samplers, strict=True)):
            rows = sampler.rows(position, self.per_domain)
            images += domain.read(rows)
            labels.append(domain.labels[rows])
            uniform.append(draws(self.seed, number, position, self.per_domain))
        views = augmented_views(
            np.concatenate(uniform)[self.image_of_view], self.strong_share, self.side, self.mirror, self.smallest_crop
        )
        return Order(images, np.concatenate(labels)[: self.labelled], self.image_of_view, views)


def plain_order(images: ImageSet, rows: np.ndarray) -> Order:
    """Whole images as they are, for scoring."""
    return Order(images.read(rows), images.labels[rows])
