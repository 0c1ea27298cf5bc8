"""The floors and the ceiling: a cross-entropy on the sources alone, or on the target's true labels too."""

import torch.nn.functional as F
from torch import Tensor

from ltc_scale.method.batch import Batch, View
from ltc_scale.method.interface import Method, Outcome
from ltc_scale.method.settings import CommonSettings


class SourceOnly(Method):
    @classmethod
    def target_views(cls, settings: CommonSettings) -> tuple[View, ...]:
        return ()

    def forward(self, batch: Batch, progress: Tensor) -> Outcome:
        return Outcome({"source": F.cross_entropy(self.head(batch.inputs), batch.labels)}, {}, None)


class AdaBN(Method):
    """Li et al., 2016. Target images are in the batch only so that BatchNorm gets their statistics."""

    def forward(self, batch: Batch, progress: Tensor) -> Outcome:
        features, labels, layout = batch
        logits = self.head(features[layout.sources])
        return Outcome({"source": F.cross_entropy(logits, labels[layout.sources])}, {}, None)


class Oracle(Method):
    uses_target_labels = True

    def forward(self, batch: Batch, progress: Tensor) -> Outcome:
        logits = self.head(batch.inputs)
        return Outcome({"supervised": F.cross_entropy(logits, batch.labels)}, {}, logits[batch.layout.target()])
