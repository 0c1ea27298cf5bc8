"""Baseline: MDD (Zhang et al., 2019). An adversary learns to agree with the classifier on the sources and to differ
from it on the target, and features learn to prevent that."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ltc_scale.method.batch import Batch
from ltc_scale.method.interface import Method, Outcome, TwoLayers, reverse_gradient
from ltc_scale.method.settings import CommonSettings

MARGIN_FACTOR = 4
"""γ, the exponential of the margin."""
REVERSAL = 0.1
"""η, the weight of the adversary's gradient in the features."""


class MDD(Method):
    def __init__(self, features: int, classes: int, domains: int, settings: CommonSettings) -> None:
        super().__init__(features, classes, domains, settings)
        self.adversary = TwoLayers(features, classes, settings)

    def forward(self, batch: Batch, progress: Tensor) -> Outcome:
        features, labels, layout = batch
        logits, sources, target = self.head(features), layout.sources, layout.target()
        rival, chosen = self.adversary(reverse_gradient(features, REVERSAL * self.ramp(progress))), logits.argmax(1)
        agreeing = F.cross_entropy(rival[sources], chosen[sources])
        differing = -log_complement(rival[target], chosen[target]).mean()
        losses = {
            "source": F.cross_entropy(logits[sources], labels[sources]),
            "disparity": MARGIN_FACTOR * agreeing + differing,
        }
        return Outcome(losses, {}, logits[target])


def log_complement(logits: Tensor, chosen: Tensor) -> Tensor:
    """[B]: log(1 − p) of each row's chosen class. Summing the other classes keeps it finite where p rounds to 1."""
    return logits.log_softmax(1).scatter(1, chosen[:, None], -torch.inf).logsumexp(1)
