"""The module that is trained: a backbone, and a method on its features."""

import torch
from torch import Tensor, nn

from ltc_scale.backbones.build import Backbone
from ltc_scale.backbones.domain_norm import split_batch_norm
from ltc_scale.config.schema import Config
from ltc_scale.method.base import Outcome
from ltc_scale.method.collective import rounding_large_sums
from ltc_scale.method.registry import METHODS


class Learner(nn.Module):
    def __init__(self, backbone: Backbone, classes: int, domains: int, config: Config, bf16: bool) -> None:
        super().__init__()
        self.norm_shares = norm_shares(config, domains)
        split_batch_norm(backbone.network, self.norm_shares, frozen=config.model.batch_norm == "frozen")
        self.backbone, self.bf16 = backbone.network, bf16
        self.method = METHODS[config.method.name](backbone.features, classes, domains, config.method)

    def forward(self, images: Tensor, labels: Tensor, progress: Tensor) -> Outcome:
        # Nothing hides the transfer of the class sums, so on many ranks its size decides the efficiency.
        with rounding_large_sums(self.bf16):
            return self.method(self.features(images), labels, progress)

    def features(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False):
            return self.backbone(images).to(images.dtype)


def norm_shares(config: Config, domains: int) -> list[int]:
    """The target's weak and strong views share statistics, as the sources' mix of weak and strong images does."""
    views = config.method.target_views
    return [1] * (domains - 1) + [views] if views and config.model.batch_norm == "per_domain" else [1]


def wants_bf16(precision: str, device: torch.device) -> bool:
    """Emulated bfloat16 is many times slower than float32; native, it is about twice as fast even on a CPU."""
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
