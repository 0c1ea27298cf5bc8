"""Baseline: DANN (Ganin et al., 2016). Features learn to hide from a critic whether they are the target's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ltc_scale.method.batch import Batch
from ltc_scale.method.interface import Method, Outcome, reverse_gradient
from ltc_scale.method.settings import CommonSettings

CRITIC_WIDTH = 256


class DANN(Method):
    def __init__(self, features: int, classes: int, domains: int, settings: CommonSettings) -> None:
        super().__init__(features, classes, domains, settings)
        self.critic = nn.Sequential(nn.Linear(features, CRITIC_WIDTH), nn.ReLU(), nn.Linear(CRITIC_WIDTH, 1))

    def forward(self, batch: Batch, progress: Tensor) -> Outcome:
        features, labels, layout = batch
        logits, sources, target = self.head(features), layout.sources, layout.target()
        is_target = self.critic(reverse_gradient(features, torch.tanh(5 * progress)))  # The paper's schedule.
        domain_loss = (F.softplus(is_target[sources]).mean() + F.softplus(-is_target[target]).mean()) / 2
        losses = {"source": F.cross_entropy(logits[sources], labels[sources]), "domain": domain_loss}
        return Outcome(losses, {}, logits[target])
