"""The baselines' training step: the trainer's recipe in plain PyTorch, without DeepSpeed."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from harness.dense_head import DenseHead
from ltc_scale.backbones.build import build_backbone
from ltc_scale.backbones.stages import fix_first_stages
from ltc_scale.config.schema import Resolved
from ltc_scale.data.task import Task
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.method.batch import Batch
from ltc_scale.method.interface import Outcome, write
from ltc_scale.method.ltc.head import LtCHead
from ltc_scale.method.settings import method_class
from ltc_scale.training.engine import parameter_groups
from ltc_scale.training.learner import autocast, batch_layout, norm_shares


class Style(NamedTuple):
    """The defaults are the paper's way."""

    tuned: bool = False
    """Channels-last, fused Adam, pinned memory, and the trainer's head in place of the dense one."""
    precision: str = "float32"
    chunks: bool = False
    """One pass, with the domains split inside each BatchNorm, in place of a pass per domain."""
    compiled: bool = False


class ChunkedNorm(nn.Module):
    def __init__(self, norm: nn.Module, shares: list[int]) -> None:
        super().__init__()
        self.norm, self.shares = norm, shares

    def forward(self, batch: Tensor) -> Tensor:
        return _by_domain(self.norm, batch, self.shares)


class PlainLearner(nn.Module):
    def __init__(self, config: Resolved, task: Task, style: Style) -> None:
        super().__init__()
        backbone, domains = build_backbone(config.model.backbone, config.data.image_size), len(task.domains)
        fix_first_stages(config.model.backbone, backbone.network, config.train.fixed_stages)
        self.backbone, self.style, self.shares = (
            backbone.network,
            style,
            norm_shares(config, batch_layout(config, domains)),
        )
        self.method = method_class(config.method.name)(
            backbone.features, len(task.manifest.classes), domains, config.method
        )
        if not style.tuned and isinstance(self.method.head, LtCHead):
            self.method.head = DenseHead(self.method.head)
        for name, layer in list(self.backbone.named_modules()):
            if isinstance(layer, _BatchNorm):
                layer.train(config.model.batch_norm != "frozen")
                if style.chunks:
                    self.backbone.set_submodule(name, ChunkedNorm(layer, self.shares))
        self.layout = torch.channels_last if style.tuned else torch.contiguous_format
        self.backbone.to(memory_format=self.layout)  # type: ignore[call-overload]
        if style.compiled:
            self.backbone.forward = torch.compile(self.backbone.forward, dynamic=False)  # type: ignore[method-assign]

    def forward(self, batch: Batch, progress: Tensor) -> Outcome:
        images = batch.inputs.contiguous(memory_format=self.layout)
        with autocast(self.style.precision, images.device):
            features = self.backbone(images) if self.style.chunks else _by_domain(self.backbone, images, self.shares)
        return self.method(batch._replace(inputs=features.float()), progress)


class PlainStep:
    def __init__(self, config: Resolved, task: Task, ranks: Ranks, style: Style, rate: float) -> None:
        torch.manual_seed(config.run.seed)
        self.learner, self.clip_norm = PlainLearner(config, task, style).to(ranks.device), config.train.clip_norm
        self.model: nn.Module = self.learner
        if ranks.world > 1:
            self.model = DistributedDataParallel(self.learner, forward_sync_buffers=False, gradient_as_bucket_view=True)
        groups = parameter_groups(self.learner.backbone, self.learner.method, config.train, rate)
        self.optimizer = torch.optim.Adam(groups, fused=style.tuned or None)
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=style.precision == "fp16")

    def __call__(self, batch: Batch, progress: float = 0.5, rate_factor: float = 1.0) -> dict[str, Tensor]:
        """Returns the losses, still on the device."""
        losses, _, _, updates = self.model(batch, batch.inputs.new_full((), progress))
        self.scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        write(updates)
        self.scaler.unscale_(self.optimizer)
        if self.clip_norm:
            nn.utils.clip_grad_norm_(self.learner.parameters(), self.clip_norm, foreach=True)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * rate_factor
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return losses


def _by_domain(module: nn.Module, batch: Tensor, shares: list[int]) -> Tensor:
    chunk = len(batch) // sum(shares)
    return torch.cat([module(part) for part in batch.split([share * chunk for share in shares])])
