"""Which image comes next: a pure function of seed, domain and position, so there is no state to lose or to share."""

from functools import lru_cache

import numpy as np

WINDOW = 4
"""Images are shuffled within so many tars at a time, which keeps reads local."""


class Sampler:
    """An endless sequence of one domain's rows: pass after pass, each a permutation of them all."""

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
