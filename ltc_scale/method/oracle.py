"""A ceiling, not a method: it trains on the target's true labels, which the batch carries for it alone."""

import torch.nn.functional as F
from torch import Tensor

from ltc_scale.method.base import Method, Outcome


class Oracle(Method):
    def forward(self, features: Tensor, labels: Tensor, progress: Tensor) -> Outcome:
        logits = self.head(features)
        return Outcome({"supervised": F.cross_entropy(logits, labels)}, {}, logits.chunk(self.domains)[-1])
