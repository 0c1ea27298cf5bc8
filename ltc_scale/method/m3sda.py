"""Baseline: M3SDA's moment matching (Peng et al., 2019), with one classifier for all sources."""

import torch
from torch import Tensor

from ltc_scale.method.base import Method, Outcome
from ltc_scale.method.collective import sum_over_ranks, world_size
from ltc_scale.method.losses import source_loss

MOMENT_WEIGHT = 0.5


class M3SDA(Method):
    def forward(self, features: Tensor, labels: Tensor, progress: Tensor) -> Outcome:
        logits, by_domain = self.head(features), features.unflatten(0, (self.domains, -1))
        (moments,) = sum_over_ranks(torch.stack([by_domain.mean(1), by_domain.square().mean(1)]) / world_size())
        losses = {
            "source": source_loss(logits[: len(labels)], labels),
            "moments": MOMENT_WEIGHT * self.ramp(progress) * moment_distance(moments),
        }
        return Outcome(losses, {}, logits[len(labels) :])


def moment_distance(moments: Tensor) -> Tensor:
    """From [2, D, d]: the mean distance of a source to the target, plus that between two sources, per feature."""
    sources = moments.shape[1] - 1
    distances = (moments[:, :, None] - moments[:, None]).norm(dim=3).sum(0) / moments.shape[2] ** 0.5
    return distances[:-1, -1].mean() + distances[:-1, :-1].sum() / max(1, sources * (sources - 1))
