"""Baseline: MCD (Saito et al., 2018). Two classifiers learn to disagree on the target, and features to reconcile them.

The paper's three alternating steps are one here, through a gradient reversal.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from ltc_scale.method.batch import Batch
from ltc_scale.method.interface import Method, Outcome, TwoLayers, reverse_gradient


class Pair(nn.ModuleList):
    def forward(self, features: Tensor) -> Tensor:
        return (self[0](features) + self[1](features)) / 2


class MCD(Method):
    head: Pair

    def build_head(self, features: int) -> Pair:
        return Pair(TwoLayers(features, self.classes, self.settings) for _ in range(2))

    def forward(self, batch: Batch, progress: Tensor) -> Outcome:
        features, labels, layout = batch
        source = sum(F.cross_entropy(each(features[layout.sources]), labels[layout.sources]) for each in self.head)
        first, second = (each(reverse_gradient(features[layout.target()])) for each in self.head)
        discrepancy = (first.softmax(1) - second.softmax(1)).abs().mean()
        losses = {"source": source, "discrepancy": -self.ramp(progress) * discrepancy}
        return Outcome(losses, {"discrepancy": discrepancy}, (first + second) / 2)
