"""Equations 12 to 15, and the edge loss. Masks stand in for indexing, so that shapes never change."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ltc_scale.method.ltc.edges import Edges, adjacency_blocks


def global_relation_loss(weights: Tensor, seen: Tensor, ends: Tensor | None = None) -> Tensor:
    """Equation 12, from seen [D, K] and A: dense [N, N], or its edges' weights and ends [N, k].

    Two blocks are compared on the entries that exist in both.
    """
    flat, exists = adjacency_blocks(Edges(weights, ends), seen)
    # ‖X − Y‖² = ‖X‖² + ‖Y‖² − 2⟨X, Y⟩ gives all D⁴ pairs from one product. An entry that does not exist is 0.
    squares = flat.square() @ exists.T
    distances = squares + squares.T - 2 * flat @ flat.T
    # The norm has no gradient at zero, and what is this near to zero is rounding.
    differs = distances > 32 * torch.finfo(distances.dtype).eps * (squares + squares.T) + 1e-24
    return (torch.where(differs, distances, 1).sqrt() * differs).mean()


def local_relation_loss(prototypes: Tensor, sums: Tensor, counts: Tensor, squares: Tensor, batch: int) -> Tensor:
    """Equation 13 from sums alone, which all ranks share: Σ‖f − c‖² = Σ‖f‖² − 2⟨Σf, c⟩ + n‖c‖²."""
    return (squares + (prototypes * (counts[:, None] * prototypes - 2 * sums)).sum()) / batch


def prototype_loss(logits: Tensor, seen: Tensor) -> Tensor:
    """Equation 15, from logits [N, K], over the prototypes seen so far [N]."""
    labels = torch.arange(len(logits), device=logits.device) % logits.shape[1]
    return (F.cross_entropy(logits, labels, reduction="none") * seen).sum() / seen.sum().clamp(min=1)


def edge_loss(log_weights: Tensor, labels: Tensor, seen: Tensor) -> Tensor:
    """For each image [B], how poorly its edges [B, N] pick its class among each domain's prototypes."""
    by_domain = log_weights.unflatten(1, seen.shape).log_softmax(2)
    own_class = by_domain.gather(2, labels[:, None, None].expand(-1, len(seen), 1))[:, :, 0]
    exists = seen.T[labels]
    return -(own_class * exists).sum(1) / exists.sum(1).clamp(min=1)
