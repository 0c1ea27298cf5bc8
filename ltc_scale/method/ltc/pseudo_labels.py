"""Pseudo-labels for the target, and which of them to trust."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ltc_scale.method.ltc.settings import MethodSettings

ENTROPY_BOUND = 0.5
MAX_THRESHOLD = 0.95
SHARE_FLOOR = 0.01
"""Of an even share. It keeps finite what is divided by the share of a class that never occurs."""
MEMORY_PER_CLASS = 50
"""The running statistics remember about this many images for each class, whatever the batch size."""
LEAST_UNEVENNESS = 0.005
CAUTION_IN_ALIGNING, CAUTION_IN_DRAWING = 0.3, 1.0
"""Drawing by a wrong estimate starves the classes that it missed, so that needs more evidence."""
MANY_CLASSES = 60
"""With fewer, there is less caution: uneven shares then do more harm, and a class is harder to miss."""
RAREST_DRAWN = 0.03
"""Of the commonest class. A class that is still learnt can still be found."""


class PseudoLabels(NamedTuple):
    labels: Tensor
    accepted: Tensor
    statistics: Tensor
    """Sums over this rank's batch. Add them over ranks, then pass them to `advanced`."""


class PseudoLabeller(nn.Module):
    running: Tensor
    """Means over recent images: the target's confidence, its class shares [K], and the sources' class shares [K]."""

    def __init__(self, classes: int, settings: MethodSettings) -> None:
        super().__init__()
        self.classes, self.settings = classes, settings
        # Confidence starts at 1, so an untrained classifier's labels are not accepted.
        self.register_buffer("running", torch.cat([torch.ones(1), torch.full([2 * classes], 1 / classes)]))

    @torch.no_grad()
    def forward(self, probabilities: Tensor, source_labels: Tensor) -> PseudoLabels:
        """From the target's class probabilities [b, K]. It reads running statistics only, never other images."""
        mean_confidence, shares, _ = self.running.split([1, self.classes, self.classes])
        if self.settings.pseudo_labels == "entropy":
            confidence, labels = probabilities.max(1)
            accepted = torch.special.entr(probabilities).sum(1) < ENTROPY_BOUND
        else:
            pull = self.settings.alignment * (1 - self._unevenness(CAUTION_IN_ALIGNING))
            surplus = (self.classes * shares + SHARE_FLOOR) ** pull
            confidence, labels = F.normalize(probabilities / surplus, p=1, dim=1).max(1)
            threshold = (mean_confidence ** (1 - self.settings.strictness)).clamp(max=MAX_THRESHOLD)
            # Alignment also lowers the bar for a class that is rarely predicted.
            accepted = confidence >= threshold * surplus.clamp(max=1)[labels]
        per_source_image = shares.new_full(source_labels.shape, len(labels) / len(source_labels))
        source_counts = torch.zeros_like(shares).index_add_(0, source_labels, per_source_image)
        return PseudoLabels(labels, accepted, torch.cat([confidence.sum()[None], probabilities.sum(0), source_counts]))

    def advanced(self, statistics: Tensor, images: int) -> Tensor:
        """The next value of `running`."""
        return self.running.lerp(statistics.detach() / images, images / (images + MEMORY_PER_CLASS * self.classes))

    def source_log_prior(self, running: Tensor) -> Tensor:
        """[K]"""
        return (self.classes * running[-self.classes :] + SHARE_FLOOR).log()

    def source_shares(self) -> Tensor | None:
        """[K]: the shares by which to draw the sources' classes. None while the target may be even."""
        if (belief := self._unevenness(CAUTION_IN_DRAWING)) < 0.1:
            return None
        shares = belief * self.running[1 : 1 + self.classes] + (1 - belief) / self.classes
        # Statistics per domain make predictions echo the drawn shares, a little evened. With very few classes that
        # echo is strong enough to drift to even shares, so the estimate is sharpened.
        shares = F.normalize(shares ** (1 + 2 / self.classes**2), p=1, dim=0)
        return shares.clamp(min=RAREST_DRAWN * shares.max())

    def _unevenness(self, caution: float) -> Tensor:
        """From 0 to 1: whether the predicted shares lie further from even ones than mistakes could have put them."""
        confidence, shares, _ = self.running.split([1, self.classes, self.classes])
        distance = (shares - 1 / self.classes).square().sum()
        doubt = LEAST_UNEVENNESS + caution * min(1, self.classes / MANY_CLASSES) * (1 - confidence[0]) ** 2
        return self.settings.follow_shares * distance**2 / (distance**2 + doubt**2)
