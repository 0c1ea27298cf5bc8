"""A training batch, and what each of its rows is. Nothing else works that out from positions."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

View = Literal["weak", "strong", "mixed"]
"""A weak view is cropped and mirrored, and a strong one distorted too. `mixed` is either by chance, as sources are."""


@dataclass(frozen=True)
class Layout:
    """`size` rows for each source, and then for each view of the target. The target's views show the same images."""

    domains: int
    """With the target, which is the last."""
    size: int
    target_views: tuple[View, ...] = ("mixed",)
    target_labels: bool = False
    """Whether the target's true labels are all shown, as to an oracle."""
    given_labels: bool = False
    """Whether some of the target's rows may have a label: the user's, or the frozen stage's."""

    @property
    def rows(self) -> int:
        return self.sources.stop + self.size * len(self.target_views)

    @property
    def sources(self) -> slice:
        return slice(0, self.size * (self.domains - 1))

    @property
    def images(self) -> slice:
        """The rows that show each image once: those of the sources, and the target's first view."""
        return slice(0, min(self.rows, self.size * self.domains))

    def target(self, view: View | None = None) -> slice:
        """The rows of one view, by default the first."""
        start = self.sources.stop + self.size * (self.target_views.index(view) if view else 0)
        return slice(start, start + self.size)

    def views(self) -> list[View]:
        """Of each row."""
        groups: list[View] = ["mixed"] * (self.domains - 1)
        return [view for view in [*groups, *self.target_views] for _ in range(self.size)]

    def domain_of_row(self, device: torch.device) -> Tensor:
        return (torch.arange(self.rows, device=device) // self.size).clamp(max=self.domains - 1)

    def image_of_row(self) -> list[int]:
        return [*range(self.sources.stop), *[*range(self.sources.stop, self.images.stop)] * len(self.target_views)]

    def groups_by_domain(self) -> list[int]:
        """How many times `size` rows each domain has."""
        return [1] * (self.domains - 1) + [len(self.target_views)]


class Batch(NamedTuple):
    inputs: Tensor
    """Images [rows, 3, side, side] for a backbone, or features [rows, d] for a method."""
    labels: Tensor
    """[rows]; -1 where a label is not known or must not be used."""
    layout: Layout


class Features(NamedTuple):
    """A frozen backbone's features of some images of one domain."""

    values: Tensor
    """[n, d], in float16."""
    labels: Tensor
    digests: Tensor
    """[n, 16], of the images' stored bytes."""
