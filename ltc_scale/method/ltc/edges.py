"""Equations 6, 8 and 9: who listens to which prototype, and how much."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ltc_scale.method.products import linear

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
        # A CPU is slow to write out [R, k, h], which this kernel avoids. ONNX has no such operator.
        if messages.is_cpu and not torch.compiler.is_exporting():
            return F.embedding_bag(self.ends, messages, mode="sum", per_sample_weights=self.weights)
        return (self.weights[:, :, None] * _rows(messages, self.ends)).sum(1)

    def dense(self, node_count: int) -> Tensor:
        if self.ends is None:
            return self.weights
        return self.weights.new_zeros(self.weights.shape[0], node_count).scatter_(1, self.ends, self.weights)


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
        remoteness = linear(-2 * points, points, points.square().sum(1).masked_fill(~seen, torch.inf))
        ends = remoteness.topk(neighbours + 1, dim=1, largest=False).indices
    # Only the kept edges are measured with a gradient, which spares the backward pass two N×N×d products.
    distances = (_rows(points, ends) - points[:, None]).square().sum(2)
    return Edges(log_kernel(distances, sigma, seen[:, None] & seen[ends]).exp(), ends)


def adjacency_blocks(edges: Edges, seen: Tensor) -> tuple[Tensor, Tensor]:
    """The D² blocks of A as rows [D², P], and which of their entries exist, from seen [D, K].

    A column is a pair of classes. With few edges, only the pairs that have one in some block get a column.
    """
    (domains, classes), exists = seen.shape, seen.to(edges.weights.dtype)
    if edges.ends is None or domains * edges.ends.shape[1] >= classes:
        blocks = edges.dense(domains * classes).view(domains, classes, domains, classes)
        far_exists = exists[:, None]
    else:
        far_domain, far_class = edges.ends // classes, edges.ends % classes
        # [K, D·k]: the classes that each class's edges reach. Edges to the same class share the last one's column.
        reached = far_class.unflatten(0, seen.shape).transpose(0, 1).flatten(1)
        width = reached.shape[1]
        columns = torch.arange(width, device=seen.device).expand_as(reached)
        column_of_pair = reached.new_zeros(classes, classes).scatter_reduce_(1, reached, columns, "amax")
        column = column_of_pair.expand(domains, -1, -1).gather(2, far_class.unflatten(0, seen.shape)).flatten(0, 1)
        narrow = Edges(edges.weights, far_domain * width + column)
        blocks, far_exists = narrow.dense(domains * width).view(domains, classes, domains, width), exists[:, reached]
    both_exist = exists[:, None, :, None] * far_exists
    return blocks.transpose(1, 2).reshape(domains**2, -1), both_exist.reshape(domains**2, -1)


def unit_points(features: Tensor, centre: Tensor) -> Tensor:
    """Features after a ReLU share one large component; without it, the angles between classes are wide."""
    return F.normalize(features - centre, dim=1, eps=1e-6)


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.flatten()).unflatten(0, (-1, indices.shape[1]))
