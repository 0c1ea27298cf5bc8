"""BatchNorm with statistics per domain, inside one pass over a batch that holds the domains one after another."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class DomainBatchNorm(nn.Module):
    """Training keeps no running statistics: `measuring` takes them afterwards, with the weights that will be used.

    So there is nothing that a bad batch could spoil, and nothing that differs between ranks.
    """

    means: Tensor
    variances: Tensor
    pooling: Tensor

    def __init__(self, plain: _BatchNorm, shares: Sequence[int], frozen: bool) -> None:
        """The batch is `sum(shares)` equal chunks, of which domain i has `shares[i]`."""
        super().__init__()
        self.weight, self.bias, self.eps = plain.weight, plain.bias, plain.eps
        # timm's BatchNormAct2d holds its activation.
        self.activation = getattr(plain, "act", None)
        self.shares, self.frozen = tuple(shares), frozen
        self.domain = len(shares) - 1
        self.measured: int | None = None
        channels = plain.num_features
        mean = torch.zeros(channels) if plain.running_mean is None else plain.running_mean
        variance = torch.ones(channels) if plain.running_var is None else plain.running_var
        self.register_buffer("means", mean.repeat(len(shares), 1))
        self.register_buffer("variances", variance.repeat(len(shares), 1))
        pooling = torch.block_diag(*(torch.full((share, share), 1 / share) for share in shares))
        self.register_buffer("pooling", pooling, persistent=False)

    def forward(self, batch: Tensor) -> Tensor:
        if self.frozen or not (self.training or self.measured is not None):
            mean, variance = self.means[self.domain], self.variances[self.domain]
            normalised = F.batch_norm(batch, mean, variance, self.weight, self.bias, eps=self.eps)
        elif torch.compiler.is_compiling():
            if type(self.activation) is nn.ReLU:
                return self.by_reduction(batch, rectify=True)
            normalised = self.by_reduction(batch)
        else:
            normalised = self.by_chunks(batch)
        return normalised if self.activation is None else self.activation(normalised)

    def by_chunks(self, batch: Tensor) -> Tensor:
        """The library's fused kernel on each domain: the fastest way without a compiler."""
        chunk = len(batch) // sum(self.shares)
        parts, momentum = [], 0.0
        if self.measured is not None:
            self.measured += 1
            momentum = 1 / self.measured
        for domain, images in enumerate(batch.split([share * chunk for share in self.shares])):
            mean, variance = (self.means[domain], self.variances[domain]) if momentum else (None, None)
            parts.append(F.batch_norm(images, mean, variance, self.weight, self.bias, True, momentum, self.eps))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def by_reduction(self, batch: Tensor, rectify: bool = False) -> Tensor:
        """One reduction over a reshaped tensor, which a compiler fuses as it does ordinary BatchNorm."""
        channels = self.means[0]
        weight = torch.ones_like(channels) if self.weight is None else self.weight
        bias = torch.zeros_like(channels) if self.bias is None else self.bias
        return _NormByReduction.apply(batch, weight, bias, self.pooling, self.eps, rectify)


class _NormByReduction(torch.autograd.Function):
    """With its backward pass written out, it takes two sums over the batch where autograd takes five.

    With `rectify` a ReLU follows, whose mask is worked out again from the input and so need not be read.
    """

    @staticmethod
    def forward(
        ctx: Any, batch: Tensor, weight: Tensor, bias: Tensor, pooling: Tensor, eps: float, rectify: bool
    ) -> Tensor:
        chunks = _as_chunks(batch, pooling)
        within, chunk_means = torch.var_mean(chunks, dim=1, correction=0, keepdim=True)
        mean = _pooled(chunk_means, pooling)
        inverse_deviation = torch.rsqrt(_pooled(within + (chunk_means - mean).square(), pooling) + eps)
        ctx.rectify = rectify
        ctx.save_for_backward(batch, weight, bias, pooling, mean, inverse_deviation)
        output = (chunks - mean) * inverse_deviation * weight + bias
        return _as_batch(output.relu() if rectify else output, batch)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        batch, weight, bias, pooling, mean, inverse_deviation = ctx.saved_tensors
        gradients, normalised = _as_chunks(gradient, pooling), (_as_chunks(batch, pooling) - mean) * inverse_deviation
        if ctx.rectify:
            gradients = torch.where(normalised * weight > -bias, gradients, 0)
        for_bias, for_weight = gradients.sum(1, keepdim=True), (gradients * normalised).sum(1, keepdim=True)
        values = gradients.shape[1]
        through_statistics = (_pooled(for_bias, pooling) + normalised * _pooled(for_weight, pooling)) / values
        for_batch = _as_batch((gradients - through_statistics) * inverse_deviation * weight, batch)
        return for_batch, for_weight.sum((0, 1)), for_bias.sum((0, 1)), None, None, None


def _as_chunks(batch: Tensor, pooling: Tensor) -> Tensor:
    """[chunks, values, channels], in the precision of the statistics."""
    return batch.movedim(1, -1).reshape(len(pooling), -1, batch.shape[1]).to(pooling.dtype)


def _as_batch(chunks: Tensor, like: Tensor) -> Tensor:
    # The compiler drops the copy. A block that returned a view would get its gradient in another layout.
    return chunks.to(like.dtype).view(like.movedim(1, -1).shape).movedim(-1, 1).clone()


def _pooled(by_chunk: Tensor, pooling: Tensor) -> Tensor:
    """For each chunk, the mean over the chunks of its domain. A plain sum lets the compiler fold it into its reader."""
    return sum((pooling[:, chunk, None, None] * row for chunk, row in enumerate(by_chunk)), torch.zeros_like(by_chunk))


def split_batch_norm(network: nn.Module, shares: Sequence[int], frozen: bool = False) -> None:
    """Replace every BatchNorm layer of a network."""
    for name, child in network.named_children():
        if isinstance(child, _BatchNorm):
            setattr(network, name, DomainBatchNorm(child, shares, frozen).train(child.training))
        else:
            split_batch_norm(child, shares, frozen)


def norm_layers(network: nn.Module) -> list[DomainBatchNorm]:
    return [layer for layer in network.modules() if isinstance(layer, DomainBatchNorm)]


def use_domain(network: nn.Module, domain: int) -> None:
    """Choose whose statistics evaluation uses; -1 is the target's. With pooled statistics, all domains' are one."""
    for layer in norm_layers(network):
        layer.domain = domain if len(layer.shares) > 1 else 0


@contextmanager
def measuring(network: nn.Module) -> Iterator[None]:
    """The batches that pass through inside this block set the statistics, each with an equal say."""
    for layer in norm_layers(network):
        layer.measured = 0
    try:
        yield
    finally:
        for layer in norm_layers(network):
            layer.measured = None
