"""A stored model as one fixed function of pixels."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights, fuse_linear_bn_weights

from ltc_scale.backbones.domain_norm import DomainBatchNorm, use_domain
from ltc_scale.method.interface import Method
from ltc_scale.method.products import linear
from ltc_scale.runs.model import ModelCard

FUSERS: dict[type, Callable] = {nn.Conv2d: fuse_conv_bn_weights, nn.Linear: fuse_linear_bn_weights}


class Classifier(nn.Module):
    """Maps RGB pixels [B, 3, side, side], from 0 to 1, to probabilities [B, K]. It stays on its first device."""

    def __init__(self, card: ModelCard, backbone: nn.Module, method: Method, device: torch.device, domain: int) -> None:
        super().__init__()
        use_domain(backbone, domain)
        fold_batch_norm(backbone)
        self.backbone = backbone.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.method = method.to(device).eval()
        self.mean, self.std = (torch.tensor(values, device=device).view(3, 1, 1) for values in (card.mean, card.std))
        self.predictor = self.method.requires_grad_(False).predictor(domain)
        for layer in backbone.modules():
            if type(layer) is nn.Linear:
                layer.forward = partial(linear, weight=layer.weight, bias=layer.bias)  # type: ignore[method-assign]
        # As training scores: a CPU stays in float32.
        self.bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classify(self.features(pixels))

    def features(self, pixels: Tensor) -> Tensor:
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=self.bf16):
            return self.backbone((pixels - self.mean) / self.std).float()

    def classify(self, features: Tensor) -> Tensor:
        return self.predictor(features)[0].softmax(1)


def fold_batch_norm(network: nn.Module) -> None:
    """With fixed statistics, those of the domain in use, BatchNorm is an affine map that the layer before can take."""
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
    return type(module) in (nn.Sequential, ResNet, BasicBlock, Bottleneck)
