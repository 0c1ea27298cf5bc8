"""The one place where the method's statistics cross ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def sum_over_ranks(*tensors: Tensor) -> list[Tensor]:
    """Sum tensors of one dtype over all ranks, in a single collective, differentiably.

    A loss may use the sums only in a way that is the same on every rank. Their gradient is then the same on every
    rank too, so its sum over ranks needs no second collective. Averaging the weights' gradients afterwards, as
    data-parallel training does, gives the gradient of one rank on the joined batch.
    """
    if world_size() == 1:
        return list(tensors)
    joined = _SumOverRanks.apply(torch.cat([tensor.flatten() for tensor in tensors]))
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        ctx.mark_dirty(local)
        dist.all_reduce(local)
        return local

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * world_size()
