"""Groups of like images, each led by the one that stands best for the rest."""

import torch
from torch import Tensor

from ltc_scale.method.products import linear

UNRELATED = 0.2
"""Images whose cosine is under this say nothing of each other."""
FEWEST_NEIGHBOURS, MOST_NEIGHBOURS = 8, 256
BLOCK_ELEMENTS = 2**24


def leaders(points: Tensor, count: int, weights: Tensor | None = None, taken: Tensor | None = None) -> Tensor:
    """Rows of `points` [N, d], which have unit length. Each in turn is the one that brings the most images, by their
    `weights`, nearer to a leader (greedy facility location). Rows in `taken` count as leaders already."""
    size = len(points)
    reach = min(size, MOST_NEIGHBOURS, max(FEWEST_NEIGHBOURS, 2 * size // count))
    blocks = [linear(block, points).topk(reach) for block in points.split(max(1, BLOCK_ELEMENTS // size))]
    cosines, ends = (torch.cat(parts) for parts in zip(*blocks, strict=True))
    worth = (cosines - UNRELATED).clamp(min=0) * (1 if weights is None else weights[ends])
    covered, is_free, chosen = points.new_zeros(size), torch.ones_like(ends[:, 0], dtype=torch.bool), []

    def lead(row: int) -> None:
        covered[ends[row]], is_free[row] = torch.maximum(covered[ends[row]], worth[row]), False

    for row in [] if taken is None else taken.tolist():
        lead(row)
    for _ in range(min(count, int(is_free.sum()))):
        chosen.append(int(torch.where(is_free, (worth - covered[ends]).clamp(min=0).sum(1), -1).argmax()))
        lead(chosen[-1])
    return torch.tensor(chosen, dtype=torch.long)


def groups(points: Tensor, count: int) -> list[Tensor]:
    """The rows of each group, from its middle outwards. The largest group comes first."""
    cosines, nearest = (points @ points[leaders(points, count)].T).max(1)
    order = cosines.argsort(descending=True)
    return sorted((order[nearest[order] == group] for group in nearest.unique()), key=len, reverse=True)
