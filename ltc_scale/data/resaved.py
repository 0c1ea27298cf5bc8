"""Finding a source that holds the target's pictures in other bytes, from a sample of bounded size."""

from contextlib import suppress

import numpy as np

from ltc_scale.data.reader import ImageSet
from ltc_scale.errors import UserError
from ltc_scale.images.cleaning import open_image, square

MOST_DECODED = 512
"""Of any one domain."""
EXPECTED_MATCHES = 48
"""A source's sample is large enough to give so many, were it a copy."""
FEWEST_MATCHES = 3
SIDE = 32
TOLERANCE = 0.03
"""The distance between two thumbnails of one picture, as a share of its contrast."""


class TargetSample:
    """A copy has its original's class, so a few whole classes hold far more pairs than as many images of all."""

    def __init__(self, target: ImageSet, classes: int) -> None:
        self.generator = np.random.default_rng(0)
        known = target.labels[(target.labels >= 0) & (target.labels < classes)]
        present, counts = self.generator.permutation(np.unique(known, return_counts=True), axis=1)
        self.classes = present[: 1 + np.searchsorted(counts.cumsum(), MOST_DECODED // 2)]
        candidates = self._of_classes(target)
        self.thumbnails = self._thumbnails(candidates, MOST_DECODED)
        self.seen = min(1, MOST_DECODED / len(candidates))

    def share_in(self, source: ImageSet) -> float:
        """An estimate of the share of the source that shows the target's pictures."""
        own = self._thumbnails(self._of_classes(source), min(MOST_DECODED, round(EXPECTED_MATCHES / self.seen)))
        contrast = own.reshape(len(own), SIDE * SIDE, 3).var(axis=1).sum(axis=1) * SIDE * SIDE
        squares = (own**2).sum(axis=1)[:, None] + (self.thumbnails**2).sum(axis=1) - 2 * own @ self.thumbnails.T
        alike = (squares < TOLERANCE**2 * contrast[:, None]).sum(axis=1)
        # One that is like many, as the empty frames of a fixed camera are, is a copy of none.
        matches = int(((alike > 0) & (alike <= 2)).sum())
        return min(1, matches / len(own) / self.seen) if matches >= FEWEST_MATCHES else 0

    def _of_classes(self, images: ImageSet) -> ImageSet:
        return images.select(np.isin(images.labels, self.classes)) if len(self.classes) else images

    def _thumbnails(self, images: ImageSet, most: int) -> np.ndarray:
        """float64, [images, SIDE × SIDE × 3]."""
        thumbnails = []
        for row in np.sort(self.generator.permutation(len(images))[:most]):
            with suppress(UserError):  # Training reports a damaged image if it meets it.
                thumbnails.append(square(open_image(images.read(slice(row, row + 1))[0]), SIDE))
        return np.array(thumbnails, np.float64).reshape(-1, SIDE * SIDE * 3)
