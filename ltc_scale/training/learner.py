"""The module that is trained: a backbone, and a method on its features."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from ltc_scale.backbones.build import Backbone
from ltc_scale.backbones.domain_norm import split_batch_norm
from ltc_scale.backbones.small_maps import speed_up_small_maps
from ltc_scale.config.schema import Config
from ltc_scale.method.base import Outcome
from ltc_scale.method.collective import rounding_large_sums
from ltc_scale.method.registry import METHODS
from ltc_scale.training.ranks import Ranks


class Learner(nn.Module):
    def __init__(self, backbone: Backbone, classes: int, domains: int, config: Config, precision: str) -> None:
        super().__init__()
        self.norm_shares = norm_shares(config, domains)
        split_batch_norm(backbone.network, self.norm_shares, frozen=config.model.batch_norm == "frozen")
        speed_up_small_maps(backbone.network)
        self.backbone, self.precision = backbone.network, precision
        self.method = METHODS[config.method.name](backbone.features, classes, domains, config.method)

    def forward(self, images: Tensor, labels: Tensor, progress: Tensor) -> Outcome:
        # Nothing hides the transfer of the class sums, so on many ranks its size decides the efficiency.
        with rounding_large_sums(self.precision == "bf16"):
            return self.method(self.features(images), labels, progress)

    def features(self, images: Tensor) -> Tensor:
        with autocast(self.precision, images.device):
            return self.backbone(images).to(images.dtype)


def norm_shares(config: Config, domains: int) -> list[int]:
    """The target's weak and strong views share statistics, as the sources' mix of weak and strong images does."""
    views = config.method.target_views
    return [1] * (domains - 1) + [views] if views and config.model.batch_norm == "per_domain" else [1]


def autocast(precision: str, device: torch.device) -> AbstractContextManager:
    if precision == "float32":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16 if precision == "bf16" else torch.float16, cache_enabled=False)


def native_precisions(device: torch.device) -> list[str]:
    """The best first. Emulated bfloat16 is many times slower than float32; native, it is about twice as fast."""
    if device.type != "cuda":
        return ["bf16", "float32"] if torch.cpu._is_avx512_bf16_supported() else ["float32"]
    bf16 = ["bf16"] if torch.cuda.is_bf16_supported(including_emulation=False) else []
    return [*bf16, "fp16", "float32"]


def choose_precision(wanted: str, ranks: Ranks) -> str:
    """Nodes with different hardware must agree, since the precision also decides what they send."""
    first, *others = ranks.gather(native_precisions(ranks.device))
    return next(name for name in first if all(name in other for other in others)) if wanted == "auto" else wanted
