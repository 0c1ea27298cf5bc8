"""Baseline: MCC (Jin et al., 2020). Target predictions learn not to share their probability between two classes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ltc_scale.method.batch import Batch
from ltc_scale.method.collective import sum_over_ranks
from ltc_scale.method.interface import Method, Outcome
from ltc_scale.method.scores import entropy

TEMPERATURE = 2.5


class MCC(Method):
    def forward(self, batch: Batch, progress: Tensor) -> Outcome:
        features, labels, layout = batch
        logits, sources, target = self.head(features), layout.sources, layout.target()
        confusion = class_confusion(logits[target] / TEMPERATURE)
        losses = {
            "source": F.cross_entropy(logits[sources], labels[sources]),
            "confusion": self.ramp(progress) * confusion,
        }
        return Outcome(losses, {"confusion": confusion}, logits[target])


def class_confusion(logits: Tensor) -> Tensor:
    """From [B, K] on each rank: the mean share of a class's correlation that lies on other classes.

    Confident images weigh more. The paper scales the weights to a mean of 1, which cancels in each row's share.
    """
    probabilities, weights = logits.softmax(1), 1 + torch.exp(-entropy(logits.detach()))
    (correlation,) = sum_over_ranks(probabilities.T @ (weights[:, None] * probabilities))
    return 1 - F.normalize(correlation, p=1, dim=1).diagonal().mean()
