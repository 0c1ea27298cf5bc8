"""How long a run is, what its rate comes to, and where in it we are."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Never

from ltc_scale.config.schema import TrainSettings
from ltc_scale.runs.checkpoints import Cursor

MIN_WARMUP_STEPS = 20
MOST_NEW_SHARES, MIN_STEPS_WITH_SHARES = 32, 20


@dataclass(frozen=True)
class Plan:
    settings: TrainSettings[Never]
    global_batch: int
    """Images of each domain in a step, on all ranks and in all accumulated batches together."""
    largest_domain: int

    @property
    def steps(self) -> int:
        """The length of the whole run, were it all at this batch."""
        by_epochs = math.ceil(self.settings.epochs * self.largest_domain / self.global_batch)
        if self.settings.max_steps:
            by_epochs = min(by_epochs, self.settings.max_steps)
        return self.settings.steps or max(by_epochs, self.settings.min_steps)

    @property
    def learning_rate(self) -> float:
        """Adam's noise stays the same when its rate grows with the square root of the batch."""
        return self.settings.learning_rate * math.sqrt(self.global_batch / self.settings.reference_batch)

    def steps_left(self, cursor: Cursor) -> int:
        return math.ceil((1 - cursor.progress) * self.steps)

    def advance(self, cursor: Cursor) -> None:
        cursor.step += 1
        cursor.position += self.global_batch
        cursor.progress = min(cursor.progress + Fraction(1, self.steps), Fraction(1))

    def rate_factor(self, progress: Fraction) -> float:
        """The share of the peak rate for the step that starts at `progress`."""
        warmup = self.settings.warmup and max(self.settings.warmup, min(MIN_WARMUP_STEPS / self.steps, 0.25))
        rise = min(1.0, (progress + 1 / self.steps) / warmup) if warmup else 1.0
        return rise * ((1 + math.cos(math.pi * progress)) / 2 if self.settings.schedule == "cosine" else 1)

    def evaluation_due(self, cursor: Cursor) -> bool:
        before = cursor.progress - Fraction(1, self.steps)
        return int(cursor.progress * self.settings.evaluations) > int(before * self.settings.evaluations)

    def new_shares_due(self, cursor: Cursor) -> bool:
        """Seldom, as new class shares for the sources start the data pipeline again."""
        return cursor.step % max(MIN_STEPS_WITH_SHARES, math.ceil(self.steps / MOST_NEW_SHARES)) == 0
