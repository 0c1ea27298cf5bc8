"""Baseline: DANN (Ganin et al., 2016). Features learn to hide from a critic whether they are the target's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ltc_scale.method.base import Method, Outcome
from ltc_scale.method.losses import source_loss
from ltc_scale.method.settings import MethodSettings

CRITIC_WIDTH = 256


class DANN(Method):
    def __init__(self, features: int, classes: int, domains: int, settings: MethodSettings) -> None:
        super().__init__(features, classes, domains, settings)
        self.critic = nn.Sequential(nn.Linear(features, CRITIC_WIDTH), nn.ReLU(), nn.Linear(CRITIC_WIDTH, 1))

    def forward(self, features: Tensor, labels: Tensor, progress: Tensor) -> Outcome:
        logits, sources = self.head(features), len(labels)
        # The same values, with the gradient reversed and scaled by the paper's schedule.
        reversed_features = features.detach() - torch.tanh(5 * progress) * (features - features.detach())
        is_target = self.critic(reversed_features)
        domain_loss = (F.softplus(is_target[:sources]).mean() + F.softplus(-is_target[sources:]).mean()) / 2
        return Outcome({"source": source_loss(logits[:sources], labels), "domain": domain_loss}, {}, logits[sources:])
