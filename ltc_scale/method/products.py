"""Large float32 products. On a CPU torch gives them to MKL, which takes over twice as long as oneDNN on AMD's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FEWEST_MULTIPLICATIONS = 2**24
"""Below this, oneDNN's set-up costs more than it saves."""


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    suits = rows.is_cpu and rows.dtype == torch.float32 and not torch.compiler.is_compiling()
    if suits and torch.backends.mkldnn.is_available() and rows.numel() * len(weight) >= FEWEST_MULTIPLICATIONS:
        return _OneDnnLinear.apply(rows.flatten(0, -2), weight, bias).unflatten(0, rows.shape[:-1])
    return F.linear(rows, weight, bias)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear(gradient, weight.T) if wanted[0] else None,
            linear(gradient.T, rows.T) if wanted[1] else None,
            gradient.sum(0) if wanted[2] else None,
        )
