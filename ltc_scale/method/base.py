"""What the training loop asks of a method."""

from typing import NamedTuple

from torch import Tensor, nn

from ltc_scale.method.graph import Updates
from ltc_scale.method.head import build_head
from ltc_scale.method.settings import MethodSettings


class Outcome(NamedTuple):
    losses: dict[str, Tensor]
    """Weighted: their sum is the objective."""
    observations: dict[str, Tensor]
    target_logits: Tensor | None
    updates: Updates = ()
    """The trainer writes these after the backward pass, unless it skips the step. A method must not write its buffers
    itself: compiled, its backward pass could then read the new values in place of the old."""


class Method(nn.Module):
    """A head, and the losses that train it. Every buffer of a method is the same on all ranks."""

    def __init__(self, features: int, classes: int, domains: int, settings: MethodSettings) -> None:
        super().__init__()
        self.classes, self.domains, self.settings = classes, domains, settings
        self.head = build_head(features, classes, domains, settings)

    def forward(self, features: Tensor, labels: Tensor, progress: Tensor) -> Outcome:
        """`features` holds b rows for each source and then for each view of the target; `labels` covers the sources.

        `progress` runs from 0 to 1.
        """
        raise NotImplementedError

    def ramp(self, progress: Tensor) -> Tensor:
        """An untrained classifier's opinion of the target is noise, so the losses that rest on it start at 0."""
        return (progress / self.settings.ramp).clamp(max=1) if self.settings.ramp else progress.new_ones(())
