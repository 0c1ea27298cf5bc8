"""Pseudo-labels for the target, and which of them to trust."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ltc_scale.method.settings import MethodSettings

ENTROPY_BOUND = 0.5
MEMORY_PER_CLASS = 50
"""The running statistics remember about this many images for each class, whatever the batch size."""


class PseudoLabels(NamedTuple):
    labels: Tensor
    accepted: Tensor
    statistics: Tensor
    """Sums over this rank's batch. Add them over ranks, then pass them to `update`."""


class PseudoLabeller(nn.Module):
    running: Tensor
    """Means over recent images: the target's confidence, its class shares [K], and the sources' class shares [K]."""

    def __init__(self, classes: int, settings: MethodSettings) -> None:
        super().__init__()
        self.classes, self.settings = classes, settings
        self.register_buffer("running", torch.cat([torch.ones(2), torch.full([2 * classes], 1 / classes)]))

    @torch.no_grad()
    def forward(self, probabilities: Tensor, source_labels: Tensor, source_logits: Tensor) -> PseudoLabels:
        """From the target's class probabilities [b, K]. It reads running statistics only, never other images."""
        (threshold, source_confidence), shares, source_shares = self.running.split([2, self.classes, self.classes])
        if self.settings.pseudo_labels == "entropy":
            confidence, labels = probabilities.max(1)
            accepted = torch.special.entr(probabilities).sum(1) < ENTROPY_BOUND
        else:
            floor = 0.01 / self.classes
            pull = ((source_shares + floor) / (shares + floor)) ** self.settings.alignment
            confidence, labels = F.normalize(probabilities * pull, p=1, dim=1).max(1)
            if self.settings.x_relative:
                accepted = confidence >= self.settings.x_relative * source_confidence
            else:
                # A class that is predicted more rarely than the sources would suggest gets a lower bar.
                accepted = confidence >= threshold.clamp(max=0.95) * (1 / pull).clamp(max=1)[labels]
        per_source_image = shares.new_full(source_labels.shape, len(labels) / len(source_labels))
        source_counts = torch.zeros_like(shares).index_add_(0, source_labels, per_source_image)
        sc = source_logits.softmax(1).amax(1).mean() * len(labels)
        statistics = torch.cat([confidence.sum()[None], sc[None], probabilities.sum(0), source_counts])
        return PseudoLabels(labels, accepted, statistics)

    def update(self, statistics: Tensor, images: int) -> None:
        self.running.lerp_(statistics.detach() / images, images / (images + MEMORY_PER_CLASS * self.classes))
