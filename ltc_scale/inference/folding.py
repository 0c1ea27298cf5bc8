"""BatchNorm with fixed statistics is an affine map, which the layer before it can take over."""

from collections.abc import Callable
from itertools import pairwise

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights, fuse_linear_bn_weights

from ltc_scale.backbones.domain_norm import DomainBatchNorm

FUSERS: dict[type, Callable] = {nn.Conv2d: fuse_conv_bn_weights, nn.Linear: fuse_linear_bn_weights}


def fold_batch_norm(network: nn.Module) -> None:
    """In place, with the statistics of the domain in use."""
    for parent in filter(_chains_its_layers, list(network.modules())):
        for (_, layer), (name, norm) in pairwise(list(parent.named_children())):
            if type(layer) in FUSERS and isinstance(norm, DomainBatchNorm) and norm.weight is not None:
                mean, variance = norm.means[norm.domain], norm.variances[norm.domain]
                fuse = FUSERS[type(layer)]
                layer.weight, layer.bias = fuse(
                    layer.weight, layer.bias, mean, variance, norm.eps, norm.weight, norm.bias
                )
                setattr(parent, name, norm.activation or nn.Identity())


def _chains_its_layers(module: nn.Module) -> bool:
    """Elsewhere, a norm that is listed after a convolution need not be the one reader of its output."""
    return type(module) is nn.Sequential or type(module).__module__ == "timm.models.resnet"
