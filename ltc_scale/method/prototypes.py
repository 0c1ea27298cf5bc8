"""Equations 1 to 4: the mean feature of each class in each domain."""

import torch
from torch import Tensor


def class_sums(features: Tensor, nodes: Tensor, counted: Tensor, node_count: int) -> tuple[Tensor, Tensor]:
    """The numerators [N, d] and denominators [N] of equations 1 and 2, from features [B, d] and their nodes [B].

    `counted` [B] is 1 for an image with a label or an accepted pseudo-label, and 0 for any other.
    """
    sums = features.new_zeros(node_count, features.shape[1]).index_add_(0, nodes, features * counted[:, None])
    return sums, features.new_zeros(node_count).index_add_(0, nodes, counted)


def moving_average(prototypes: Tensor, seen: Tensor, sums: Tensor, counts: Tensor, beta: float) -> Tensor:
    """Equations 3 and 4, [N, d]. A prototype starts at its first batch mean, and stays put when its class is absent."""
    rate = (counts > 0) * (1 - beta * seen.to(sums.dtype))
    return torch.addcmul(prototypes * (1 - rate)[:, None], sums, (rate / counts.clamp(min=1))[:, None])
