"""Which of a domain's images comes next."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ltc_scale.data.reader import ImageSet
from ltc_scale.method.batch import Layout

WINDOW = 4
"""Images are shuffled within so many tars at a time, which keeps reads local."""
LABELLED_SHARE, IMAGES_PER_LABEL = 0.25, 200
"""Labelled images make up at least that share of a target's draws, but none more than one in so many."""


class Sampler:
    """An endless sequence of one domain's rows: pass after pass, each a permutation of them all.

    It is a pure function of seed, domain and position, so there is no state to lose or to share."""

    def __init__(self, shard_of_row: np.ndarray, seed: int, domain: int, weights: np.ndarray | None = None) -> None:
        """With `weights`, a pass is as long, and holds each row in proportion to its weight."""
        self.shard_of_row, self.seed, self.domain, self.weights = shard_of_row, seed, domain, weights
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
        if self.weights is not None:
            marks = (shuffled + generator.random()) / len(shuffled) * self.weights.sum()
            shuffled = np.searchsorted(self.weights.cumsum(), marks, side="right").clip(max=len(shuffled) - 1)
        # A stable sort of 16-bit keys is a radix sort, so a pass starts without a pause.
        return shuffled[np.argsort(window_of_shard.astype(np.uint16)[self.shard_of_row[shuffled]], kind="stable")]


def domain_samplers(
    domains: Sequence[ImageSet], layout: Layout, seed: int, source_shares: Sequence[float] = ()
) -> list[Sampler]:
    """One for each domain that a batch shows."""

    def weights(number: int, labels: np.ndarray) -> np.ndarray | None:
        if number == layout.domains - 1:
            return _favouring(labels >= 0)
        return np.array(source_shares)[labels] / np.bincount(labels)[labels] if source_shares else None

    shown = enumerate(domains[: layout.images.stop // layout.size])
    return [Sampler(images.index["shard"], seed, number, weights(number, images.labels)) for number, images in shown]


def _favouring(labelled: np.ndarray) -> np.ndarray | None:
    share = min(LABELLED_SHARE, labelled.sum() / IMAGES_PER_LABEL)
    if share <= labelled.mean():
        return None
    return np.where(labelled, share / labelled.sum(), (1 - share) / (~labelled).sum())
