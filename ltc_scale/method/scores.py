"""Judging predictions without labels."""

import math

import torch
from torch import Tensor


def entropy(logits: Tensor) -> Tensor:
    """Equation 17 for each image, [B]."""
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


def information_score(mean_probabilities: Tensor, mean_entropy: Tensor) -> float:
    """The mutual information between image and predicted class, over log K: 1 when confident and evenly spread."""
    information = float(torch.special.entr(mean_probabilities).sum() - mean_entropy)
    return max(0.0, information) / math.log(len(mean_probabilities))


def effective_classes(shares: Tensor) -> float:
    """How many evenly used classes would have the entropy of these shares: K when flat, 1 after a collapse."""
    return math.exp(torch.special.entr(shares / shares.sum()).sum())
