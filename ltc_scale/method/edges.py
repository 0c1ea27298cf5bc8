"""Equations 6, 8 and 9: who listens to which prototype, and how much."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NO_EDGE = -1e4
"""The logarithm of an absent edge: its exponential is exactly 0, and unlike -inf it leaves gradients finite."""


class Edges(NamedTuple):
    """Rows of an adjacency matrix whose columns are the N prototypes."""

    weights: Tensor
    """[R, k], or [R, N] when every edge is kept."""
    ends: Tensor | None
    """[R, k], the prototype at the end of each edge; None when every edge is kept."""

    def propagate(self, messages: Tensor) -> Tensor:
        """The product with messages [N, h], as [R, h]."""
        if self.ends is None:
            return self.weights @ messages
        return (self.weights[:, :, None] * _rows(messages, self.ends)).sum(1)

    def dense(self, node_count: int) -> Tensor:
        if self.ends is None:
            return self.weights
        return self.weights.new_zeros(self.weights.shape[0], node_count).scatter_(1, self.ends, self.weights)

    def divided_by(self, degrees: Tensor) -> "Edges":
        return Edges(self.weights / degrees[:, None], self.ends)


def squared_distances(rows: Tensor, columns: Tensor) -> Tensor:
    """[R, N] from points [R, d] and [N, d]."""
    lengths = rows.square().sum(1, keepdim=True) + columns.square().sum(1)
    return torch.addmm(lengths, rows, columns.T, alpha=-2).clamp(min=0)


def log_kernel(distances: Tensor, sigma: Tensor, exists: Tensor) -> Tensor:
    """The logarithm of the Gaussian kernel of equations 6 and 8, from squared distances."""
    return torch.where(exists, distances / (-2 * sigma**2), NO_EDGE).clamp(min=NO_EDGE)


def query_edges(log_weights: Tensor, neighbours: int | None) -> Edges:
    """Equation 8, as rows of Sᵀ, from the log kernel [B, N]."""
    if neighbours is None:
        return Edges(log_weights.exp(), None)
    nearest, ends = log_weights.topk(neighbours, dim=1)
    return Edges(nearest.exp(), ends)


def prototype_edges(points: Tensor, seen: Tensor, sigma: Tensor, neighbours: int | None) -> Edges:
    """Equation 6, from the prototypes' points [N, d]. A prototype not yet seen has no edges, not even to itself."""
    if neighbours is None:
        # Rounding leaves a node a little way from itself, which a narrow kernel would turn into a lost edge.
        distances = squared_distances(points, points) * (1 - torch.eye(len(points), device=points.device))
        return Edges(log_kernel(distances, sigma, seen[:, None] & seen).exp(), None)
    with torch.no_grad():
        remoteness = torch.addmm(points.square().sum(1).masked_fill(~seen, torch.inf), points, points.T, alpha=-2)
        ends = remoteness.topk(neighbours + 1, dim=1, largest=False).indices
    # Only the kept edges are measured with a gradient, which spares the backward pass two N×N×d products.
    distances = (_rows(points, ends) - points[:, None]).square().sum(2)
    return Edges(log_kernel(distances, sigma, seen[:, None] & seen[ends]).exp(), ends)


def unit_points(features: Tensor, centre: Tensor) -> Tensor:
    """Features after a ReLU share one large component; without it, the angles between classes are wide."""
    return F.normalize(features - centre, dim=1, eps=1e-6)


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.flatten()).unflatten(0, (-1, indices.shape[1]))
