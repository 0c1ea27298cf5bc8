"""Baseline: M3SDA's moment matching (Peng et al., 2019), with one classifier for all sources."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ltc_scale.method.batch import Batch
from ltc_scale.method.collective import sum_over_ranks, world_size
from ltc_scale.method.interface import Method, Outcome

MOMENT_WEIGHT = 0.5


class M3SDA(Method):
    def forward(self, batch: Batch, progress: Tensor) -> Outcome:
        features, labels, layout = batch
        logits, by_domain = self.head(features), features.unflatten(0, (-1, layout.size))
        (moments,) = sum_over_ranks(torch.stack([by_domain.mean(1), by_domain.square().mean(1)]) / world_size())
        losses = {
            "source": F.cross_entropy(logits[layout.sources], labels[layout.sources]),
            "moments": MOMENT_WEIGHT * self.ramp(progress) * moment_distance(moments),
        }
        return Outcome(losses, {}, logits[layout.target()])


def moment_distance(moments: Tensor) -> Tensor:
    """From [2, D, d]: the mean distance of a source to the target, plus that between two sources, per feature."""
    sources = moments.shape[1] - 1
    distances = (moments[:, :, None] - moments[:, None]).norm(dim=3).sum(0) / moments.shape[2] ** 0.5
    return distances[:-1, -1].mean() + distances[:-1, :-1].sum() / max(1, sources * (sources - 1))
