"""Measuring the range that a domain's deep images share. It takes a pass of its own, so it waits until one is met."""

from collections.abc import Callable
from typing import TypeVar

from ltc_scale.data.sharding.catalogue import Plan
from ltc_scale.data.sharding.files import ImageFile
from ltc_scale.images import PixelRanges
from ltc_scale.images.cleaning import UnreadableImageError, extent_of
from ltc_scale.images.deep_pixels import Extent, shared_ranges
from ltc_scale.images.workers import Workers
from ltc_scale.progress import Progress

Result = TypeVar("Result")
NEARLY_BLACK = 1 / 14


class UnmeasuredError(Exception):
    """A deep image was met in this domain, which is not yet measured."""


class DomainRanges:
    def __init__(self, plan: Plan, pool: Workers, progress: Progress) -> None:
        self.plan, self.pool, self.progress = plan, pool, progress
        self.by_domain: dict[str, PixelRanges] = {}
        self.notes: list[str] = []

    def measuring(self, work: Callable[[], Result]) -> Result:
        """Do `work`, and take it up again after measuring each domain in which it meets a deep image."""
        while True:
            try:
                return work()
            except UnmeasuredError as error:
                self._measure(error.args[0])

    def _measure(self, domain: str) -> None:
        files = [
            sample.file for (name, _), samples in self.plan.samples.items() if name == domain for sample in samples
        ]
        extents = []
        with self.progress.bar(f"Measuring {domain}", len(files)) as bar:
            for extent in self.pool.map(_extent, files):
                extents += [extent] if extent else []
                bar.update()
        self.by_domain[domain] = shared_ranges(extents)
        for kind, (black, white) in self.by_domain[domain].items():
            highs = [extent.high for extent in extents if extent.kind == kind]
            note = f"{domain}: in its {len(highs):,} deep {kind} images, {black:g} is black and {white:g} is white."
            if dark := sum(high - black < NEARLY_BLACK * (white - black) for high in highs):
                note += (
                    f" {dark:,} stay nearly black: if they are of another bit depth, make them a domain of their own."
                )
            self.notes.append(note)


def _extent(file: ImageFile) -> Extent | None:
    try:
        return extent_of(file.read())
    except UnreadableImageError:
        return None
