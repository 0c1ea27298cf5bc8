"""Baseline: learn from the sources, and never see the target."""

from torch import Tensor

from ltc_scale.method.base import Method, Outcome
from ltc_scale.method.losses import source_loss


class SourceOnly(Method):
    def forward(self, features: Tensor, labels: Tensor, progress: Tensor) -> Outcome:
        return Outcome({"source": source_loss(self.head(features), labels)}, {}, None)
