"""Edges between the target's own images, and what flows along them. N images, K classes, d features."""

import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ltc_scale.method.collective import own_rank, sum_over_ranks, world_size
from ltc_scale.method.ltc.edges import Edges
from ltc_scale.method.products import linear

NEIGHBOURS = 6
EDGE_POWER = 5
"""An edge weighs its cosine to this power, so that a near neighbour counts for far more than a middling one."""
BLOCK_ELEMENTS = 2**24
"""Of the similarities that are held at a time."""
SHRINKAGE = 0.5


def nearest_images(points: Tensor, beat: Callable[[], None]) -> Edges:
    """Each image's nearest others, from points of unit length [N, d]. Ranks share the rows, a block at a time."""
    count, kept = len(points), min(NEIGHBOURS, len(points) - 1)
    weights, ends = points.new_zeros(count, kept), points.new_zeros(count, kept, dtype=torch.long)
    size = max(1, min(BLOCK_ELEMENTS // count, -(-count // world_size())))
    for start in range(own_rank() * size, count, world_size() * size):
        cosines = linear(points[start : start + size], points)
        cosines.diagonal(start).fill_(-2)
        nearest, ends[start : start + size] = cosines.topk(kept)
        weights[start : start + size] = edge_weights(nearest)
        beat()
    return Edges(*sum_over_ranks(weights), *sum_over_ranks(ends))


def edge_weights(cosines: Tensor) -> Tensor:
    return cosines.clamp(min=1e-3) ** EDGE_POWER


def symmetric_adjacency(edges: Edges) -> Tensor:
    """Sparse [N, N]: every edge runs both ways, and is divided by the roots of its two ends' degrees."""
    assert edges.ends is not None
    count, weights = len(edges.ends), edges.weights.flatten().repeat(2)
    pairs = torch.stack(
        [torch.arange(count).to(edges.ends).repeat_interleave(edges.ends.shape[1]), edges.ends.flatten()]
    )
    pairs = torch.cat([pairs, pairs.flip(0)], dim=1)
    scales = weights.new_zeros(count).index_add_(0, pairs[0], weights).clamp(min=1e-20).rsqrt()
    with warnings.catch_warnings(action="ignore"):  # torch calls sparse matrices a beta.
        return (
            torch.sparse_coo_tensor(pairs, weights * scales[pairs].prod(0), (count, count)).coalesce().to_sparse_csr()
        )


def spread(adjacency: Tensor, own: Tensor, trust: float) -> Tensor:
    """Label propagation (Zhou et al., 2004): each image's probabilities [N, K], with `trust` put in its neighbours'."""
    shared = own
    for _ in range(round(1.5 / (1 - trust))):
        shared = torch.addmm(own, adjacency, shared, beta=1 - trust, alpha=trust)
    return F.normalize(shared, p=1, dim=1)


def whitening(points: Tensor, chances: Tensor) -> Tensor:
    """[d, d]. It damps the directions in which images of one class differ, such as the target's backgrounds."""
    means = chances.T @ points / (chances.sum(0)[:, None] + 1e-6)
    deviations = points - means[chances.argmax(1)]
    covariance = (deviations.T @ deviations).double()
    spreads, directions = torch.linalg.eigh(covariance / (covariance.diagonal().mean() + 1e-12))
    return (directions * ((1 - SHRINKAGE) * spreads + SHRINKAGE).rsqrt() @ directions.T).to(points.dtype)
