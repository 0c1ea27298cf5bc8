"""Summing gradients over ranks while the backward pass still runs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ltc_scale.method.collective import run_collective

BUCKET_ELEMENTS = 2**22
LAST_BUCKET_ELEMENTS = 2**18
"""The first layers' gradients come last, and nothing hides their transfer, so their bucket is small."""


class GradientExchange:
    """Buckets are fixed and leave in a fixed order, so the sums are the same from run to run.

    The last bucket is in float32 and also carries the step's small numbers: losses, timings and requests to stop.
    Logging and agreeing therefore cost no collective of their own.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], wire_dtype: torch.dtype) -> None:
        self.last, *others = _buckets(parameters)
        self.buckets, self.wire_dtype = others[::-1], wire_dtype
        self.missing = [len(bucket) for bucket in self.buckets]
        self.sent: list[_Transfer] = []
        self.sending = True
        """Off while gradients only accumulate."""
        for number, bucket in enumerate(self.buckets):
            for parameter in bucket:
                parameter.register_post_accumulate_grad_hook(partial(self._arrived, number))

    def finish(self, log_values: Tensor) -> Tensor:
        """Leave the sums in the parameters' gradients, and return the sum of `log_values`."""
        late = [_Transfer(bucket, self.wire_dtype) for bucket in self.buckets[len(self.sent) :]]
        late.append(_Transfer(self.last, log_values.dtype, log_values))
        transfers = [*self.sent, *late]
        run_collective(partial(_exchange, late, transfers))
        for transfer in transfers:
            torch._foreach_copy_(transfer.gradients, transfer.views)
        self.missing, self.sent = [len(bucket) for bucket in self.buckets], []
        return late[-1].log_values

    def _arrived(self, number: int, _: Tensor) -> None:
        if not self.sending:
            return
        self.missing[number] -= 1
        first = len(self.sent)
        while len(self.sent) < len(self.buckets) and not self.missing[len(self.sent)]:
            self.sent.append(_Transfer(self.buckets[len(self.sent)], self.wire_dtype))
        if ready := self.sent[first:]:
            run_collective(partial(_exchange, ready, []))


class _Transfer:
    def __init__(self, parameters: list[nn.Parameter], dtype: torch.dtype, log_values: Tensor | None = None) -> None:
        for parameter in parameters:
            if parameter.grad is None:  # A layer that this rank's forward pass did not use.
                parameter.grad = torch.zeros_like(parameter)
        self.gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        sizes = [*(gradient.numel() for gradient in self.gradients), 0 if log_values is None else len(log_values)]
        self.flat = self.gradients[0].new_empty(sum(sizes), dtype=dtype)
        *parts, self.log_values = self.flat.split(sizes)
        self.views = [part.as_strided(like.shape, like.stride()) for part, like in zip(parts, parameters, strict=True)]
        torch._foreach_copy_(self.views, self.gradients)
        if log_values is not None:
            self.log_values.copy_(log_values)
        self.work: Any = None


def _exchange(to_start: list[_Transfer], to_await: list[_Transfer]) -> None:
    for transfer in to_start:
        transfer.work = dist.all_reduce(transfer.flat, async_op=True)
    for transfer in to_await:
        transfer.work.wait()


def _buckets(parameters: Sequence[nn.Parameter]) -> list[list[nn.Parameter]]:
    """In the order of the forward pass."""
    buckets: list[list[nn.Parameter]] = [[]]
    room = LAST_BUCKET_ELEMENTS
    for parameter in parameters:
        if buckets[-1] and parameter.numel() > room:
            buckets.append([])
            room = BUCKET_ELEMENTS
        buckets[-1].append(parameter)
        room -= parameter.numel()
    return buckets
