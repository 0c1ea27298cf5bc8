"""The target's graph as the close of fine-tuning."""

from collections.abc import Callable

import torch
from torch import Tensor

from ltc_scale.method.batch import Features
from ltc_scale.method.ltc.target_graph import FLOOR, TargetGraph, rough_spreading

SOFTENING = 3
"""Self-training leaves the head sure of its mistakes too, so its logits are divided by this before they spread."""
FITTING_ROUNDS = 20


class ClosingGraph(TargetGraph):
    offsets: Tensor
    """[K]. Softening alone would move the classes' shares towards even ones, and let a rare class grow."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__(features)
        self.register_buffer("offsets", torch.zeros(classes))

    def softened(self, logits: Tensor) -> Tensor:
        return (logits / SOFTENING + self.offsets).softmax(1)

    def close(
        self, target: Features, logits: Tensor, centre: Tensor, class_means: Tensor, beat: Callable[[], None]
    ) -> float:
        """From the head's logits [N, K]. Returns how often the graph keeps the head's answer."""
        shares = logits.softmax(1).mean(0)
        self.offsets.zero_()
        for _ in range(FITTING_ROUNDS):
            self.offsets += ((shares + FLOOR) / (self.softened(logits).mean(0) + FLOOR)).log()
        own = self.softened(logits)
        return self.settle(target, centre, own, rough_spreading(target, beat)(own), class_means, beat)[1]
