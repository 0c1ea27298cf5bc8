"""The one place where the method's statistics cross ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

MIN_ROUNDED_ELEMENTS = 2**20
"""A smaller transfer costs its latency, whatever its precision."""
BF16_PIECES = 3
"""So many bfloat16 numbers hold a float32 exactly."""

_rounding = ContextVar("rounding", default=False)
_deferred: list[Callable[[Callable[[], object]], None]] = []


@contextmanager
def deferring_collectives(record: Callable[[Callable[[], object]], None]) -> Iterator[None]:
    """Inside, collectives go to `record` and do not run. A CUDA graph's capture needs them left out."""
    _deferred.append(record)
    try:
        yield
    finally:
        _deferred.pop()


@contextmanager
def other_ranks_may_be_lost() -> Iterator[None]:
    """For collectives. Gloo reports a broken connection as a plain RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        raise error if isinstance(error, torch.OutOfMemoryError) else dist.DistNetworkError(str(error)) from None


def run_collective(collective: Callable[[], object]) -> None:
    """`collective` must work in place and launch nothing else, so that it can be called again at each replay."""
    collective = other_ranks_may_be_lost()(collective)
    _deferred[-1](collective) if _deferred else collective()


@contextmanager
def rounding_large_sums(enabled: bool) -> Iterator[None]:
    """Inside, the largest tensor of a sum may travel in bfloat16. Use it for features that were computed so."""
    token = _rounding.set(enabled)
    try:
        yield
    finally:
        _rounding.reset(token)


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def sum_over_ranks(*tensors: Tensor) -> list[Tensor]:
    """Sum tensors of one dtype over all ranks, in a single collective, differentiably.

    A loss may use the sums only in a way that is the same on every rank. Their gradient is then the same on every
    rank too, so its sum over ranks needs no second collective. Averaging the weights' gradients afterwards, as
    data-parallel training does, gives the gradient of one rank on the joined batch.
    """
    if world_size() == 1:
        return list(tensors)
    return _sum_outside_compiled_code(*tensors)


@torch._disable_dynamo
def _sum_outside_compiled_code(*tensors: Tensor) -> list[Tensor]:
    return list(_SumOverRanks.apply(*tensors))


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        flat, sizes = [tensor.flatten() for tensor in tensors], [tensor.numel() for tensor in tensors]
        largest, others = max(sizes), sum(sizes) - max(sizes)
        if _rounding.get() and largest >= max(MIN_ROUNDED_ELEMENTS, BF16_PIECES * world_size() * others):
            sums = _sums_in_bf16(flat, sizes.index(largest))
        else:
            joined = torch.cat(flat)
            run_collective(lambda: dist.all_reduce(joined))
            sums = list(joined.split(sizes))
        return tuple(total.view_as(tensor) for total, tensor in zip(sums, tensors, strict=True))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradient * world_size() for gradient in gradients)


def _sums_in_bf16(flat: list[Tensor], rounded: int) -> list[Tensor]:
    """Only `flat[rounded]` is rounded. Counts must not be, so each rank sends the others exactly, in its own slot."""
    large, small = flat[rounded], flat[:rounded] + flat[rounded + 1 :]
    rest = torch.cat([large[:0], *small])
    wire = large.new_zeros(len(large) + world_size() * BF16_PIECES * len(rest), dtype=torch.bfloat16)
    bulk, slots = wire[: len(large)].copy_(large), wire[len(large) :].view(world_size(), BF16_PIECES, len(rest))
    for piece in slots[dist.get_rank()]:
        rest = rest - piece.copy_(rest)
    run_collective(lambda: dist.all_reduce(wire))
    sums = list(slots.to(large.dtype).sum(1).sum(0).split([len(tensor) for tensor in small]))
    sums.insert(rounded, bulk.to(large.dtype))
    return sums
