"""Where gradients are summed and Adam's state is kept: whole on every rank, or divided among them by ZeRO.

Either way a checkpoint holds whole tensors by name, so the stage and the number of ranks may change on resume.
"""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp import GradScaler

from ltc_scale.distributed.gradients import GradientExchange
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.method.collective import run_collective

MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer(Protocol):
    adam: Any

    def backward(self, loss: Tensor, *, last: bool) -> None:
        """Add to the gradients. `last` marks the last batch of a step."""

    def finish(self, log_values: Tensor, scaler: GradScaler) -> tuple[Tensor, Tensor]:
        """Leave the gradients summed and unscaled. Returns the sum of `log_values`, and the norm of all gradients."""

    def tensors(self) -> dict[str, Tensor]:
        """All ranks call this, and at least the first gets Adam's whole state."""

    def take_from_first(self, tensors: dict[str, Tensor]) -> None:
        """All ranks call this with what `tensors` gave them, and take the values that the first rank's now hold."""


class WholeOptimizer:
    """ZeRO stage 0."""

    def __init__(self, engine: Any, ranks: Ranks, wire_dtype: torch.dtype) -> None:
        self.engine, self.ranks, self.adam = engine, ranks, engine.optimizer
        self.weights = {name: weight for name, weight in engine.module.named_parameters() if weight.requires_grad}
        self.exchange = GradientExchange(list(self.weights.values()), wire_dtype) if ranks.world > 1 else None

    def backward(self, loss: Tensor, *, last: bool) -> None:
        if self.exchange:
            self.exchange.sending = last
        self.engine.backward(loss)

    def finish(self, log_values: Tensor, scaler: GradScaler) -> tuple[Tensor, Tensor]:
        if self.exchange:
            log_values = self.exchange.finish(log_values)
        scaler.unscale_(self.adam)
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        return log_values, torch.nn.utils.get_total_norm(gradients)

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{name}.{kind}": tensor
            for name, weight in self.weights.items()
            for kind, tensor in self.adam.state[weight].items()
        }

    def take_from_first(self, tensors: dict[str, Tensor]) -> None:
        self.ranks.copy_from_first(tensors.values())


class DividedOptimizer:
    """ZeRO stages 1 and 2. DeepSpeed lays each group's weights end to end, and a rank owns an equal part of that row.

    It sums the gradients, runs Adam on the rank's parts, and gathers the new weights.
    """

    def __init__(self, engine: Any, ranks: Ranks) -> None:
        self.engine, self.ranks, self.adam = engine, ranks, engine.basic_optimizer
        self.holder_of_norm = torch.zeros((), device=ranks.device)
        self.for_scaler = torch.optim.SGD([self.holder_of_norm])

    def backward(self, loss: Tensor, *, last: bool) -> None:
        self.engine.set_gradient_accumulation_boundary(last)
        self.engine.backward(loss)

    def finish(self, log_values: Tensor, scaler: GradScaler) -> tuple[Tensor, Tensor]:
        own = [gradient for group in self.engine.optimizer.averaged_gradients.values() for gradient in group]
        sums = torch.cat([log_values, torch.nn.utils.get_total_norm(own).square()[None]])
        run_collective(lambda: dist.all_reduce(sums))
        norm = self.holder_of_norm.grad = sums[-1].sqrt()
        if scaler.is_enabled():
            torch._foreach_div_(own, scaler.scale(torch.ones_like(norm)))
            # The scaler judges the norm, since a rank's own part may be finite when another's has overflowed.
            scaler.unscale_(self.for_scaler)
        return sums[:-1], norm

    def tensors(self) -> dict[str, Tensor]:
        """Copies, in the first rank's host memory."""
        tensors: dict[str, Tensor] = {}
        for weights, state in self._groups():
            for kind in MOMENTS:
                if (row := self.ranks.join_on_first(state[kind])) is not None:
                    tensors |= {f"{name}.{kind}": _stretch(row, weight) for name, weight in weights.items()}
            if self.ranks.is_first:
                tensors |= {f"{name}.step": state["step"].clone() for name in weights}
        return tensors

    def take_from_first(self, tensors: dict[str, Tensor]) -> None:
        for weights, state in self._groups():
            for kind in MOMENTS:
                row = None
                if self.ranks.is_first:
                    row = torch.zeros(self.ranks.world * len(state[kind]))
                    for name, weight in weights.items():
                        _stretch(row, weight).copy_(tensors[f"{name}.{kind}"])
                self.ranks.divide_from_first(row, state[kind])
            if self.ranks.is_first:
                # At stage 0, a weight that gets no gradient counts no steps.
                state["step"].fill_(max(tensors[f"{name}.step"].item() for name in weights))
            self.ranks.copy_from_first([state["step"]])

    def _groups(self) -> Iterator[tuple[dict[str, Tensor], dict[str, Tensor]]]:
        """Each group's weights by name, and Adam's state for this rank's part of them."""
        for weights, group in zip(self.engine.optimizer.bit16_groups, self.adam.param_groups, strict=True):
            yield {self.engine.param_names[weight]: weight for weight in weights}, self.adam.state[group["params"][0]]


def _stretch(row: Tensor, weight: Tensor) -> Tensor:
    """The stretch of `row` that lies where `weight` does in its group's row."""
    return row.narrow(0, weight.storage_offset(), weight.numel()).view_as(weight)
