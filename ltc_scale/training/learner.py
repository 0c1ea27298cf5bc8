"""The module that is trained, a backbone with a method on its features, and the moving average of its weights."""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ltc_scale.backbones.build import Backbone, trained_part
from ltc_scale.backbones.cpu_convolutions import speed_up_convolutions
from ltc_scale.backbones.domain_norm import split_batch_norm
from ltc_scale.backbones.stages import fix_first_stages
from ltc_scale.config.schema import Resolved
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.errors import UserError
from ltc_scale.method.batch import Batch, Layout
from ltc_scale.method.collective import rounding_large_sums
from ltc_scale.method.interface import Outcome
from ltc_scale.method.settings import method_class

UPDATES_PER_HORIZON = 16


class Learner(nn.Module):
    def __init__(self, backbone: Backbone, classes: int, layout: Layout, config: Resolved, precision: str) -> None:
        super().__init__()
        frozen = not config.train.finetune
        method = method_class(config.method.name, frozen=frozen)
        network = trained_part(backbone, frozen, method.trains_on_features)
        self.layout, self.norm_shares = layout, norm_shares(config, layout)
        split_batch_norm(network, self.norm_shares, frozen=config.model.batch_norm == "frozen")
        speed_up_convolutions(network)
        self.backbone, self.precision = network, precision
        self.method = method(backbone.features, classes, layout.domains, config.method)

    def forward(self, batch: Batch, progress: Tensor) -> Outcome:
        # Nothing hides the transfer of the class sums, so on many ranks its size decides the efficiency.
        with rounding_large_sums(self.precision == "bf16"):
            outcome: Outcome = self.method(batch._replace(inputs=self.features(batch.inputs)), progress)
        if not batch.layout.given_labels or outcome.target_logits is None:
            return outcome
        given = batch.labels[batch.layout.target()]
        loss = F.cross_entropy(outcome.target_logits, given, ignore_index=-1, reduction="none").mean()
        return outcome._replace(losses=outcome.losses | {"target_labels": loss})

    def features(self, images: Tensor) -> Tensor:
        with autocast(self.precision, images.device):
            return self.backbone(images).to(images.dtype)


def shape_backward_pass(backbone: Backbone, config: Resolved) -> None:
    """A frozen backbone has none. DomainBatchNorm keeps nothing in training, so it may run twice."""
    if not config.train.finetune:
        return
    fix_first_stages(config.model.backbone, backbone.network, config.train.fixed_stages)
    if config.train.recompute:
        try:
            cast(Any, backbone.network).set_grad_checkpointing(True)
        except (AttributeError, AssertionError):  # Those of timm's networks that cannot do it assert so.
            raise UserError(
                f"The backbone '{config.model.backbone}' cannot recompute its activations; timm's ResNets and "
                "transformers can. Set train.recompute=false, and to save memory lower train.batch_per_domain and "
                "raise train.accumulate."
            ) from None


def batch_layout(config: Resolved, domains: int) -> Layout:
    method = method_class(config.method.name, frozen=not config.train.finetune)
    views = method.target_views(config.method)
    given = bool(views and (config.data.target_labels or (config.train.finetune and config.train.teaching)))
    return Layout(domains, config.train.batch_per_domain, views, method.uses_target_labels, given)


def norm_shares(config: Resolved, layout: Layout) -> list[int]:
    """The target's weak and strong views share statistics, as the sources' mix of weak and strong images does."""
    return layout.groups_by_domain() if layout.target_views and config.model.batch_norm == "per_domain" else [1]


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


class WeightAverage:
    """This, not the live network, is scored and saved."""

    def __init__(self, learner: Learner, horizon: float) -> None:
        """`horizon` is in steps. Make the average before the learner is compiled or given hooks."""
        self.live, self.model = learner, copy.deepcopy(learner).eval().requires_grad_(False)
        self.horizon = horizon
        # Neighbouring steps' weights hardly differ, so a few samples make as good an average, at almost no cost.
        self.every = max(1, int(horizon / UPDATES_PER_HORIZON))

    def update(self, step: int) -> None:
        if self.horizon and step % self.every == 0:
            self._move(min(1.0, self.every / min(self.horizon, step)))

    @torch.no_grad()
    def current(self, step: int) -> Learner:
        """The averaged weights with the live graph, which no longer matches them: refresh it before use."""
        if not self.horizon or step < self.every:
            self._move(1.0)
        self.model.load_state_dict(dict(self.live.named_buffers()), strict=False)
        return self.model

    def _move(self, share: float) -> None:
        get_ema_multi_avg_fn(1 - share)(list(self.model.parameters()), list(self.live.parameters()), None)
