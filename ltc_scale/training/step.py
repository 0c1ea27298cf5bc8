"""One training step. Its shapes are static and it never waits for the host, so it can be captured."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ltc_scale.config.schema import TrainSettings
from ltc_scale.method.base import Outcome
from ltc_scale.training.acceleration import CapturedStep, compile_backbone
from ltc_scale.training.gradients import GradientExchange
from ltc_scale.training.ranks import Ranks


class Notes(NamedTuple):
    """What a rank's host tells all ranks with each step. Times are those of its previous step."""

    stop_signal: float = 0
    wants_checkpoint: float = 0
    step_seconds: float = 0
    data_wait_seconds: float = 0
    own_seconds: float = 0
    gpu_memory_bytes: float = 0


class Report(NamedTuple):
    """What came of a step. It is the same on every rank."""

    step: int
    losses: dict[str, float]
    observations: dict[str, float]
    predicted: Tensor
    """[K], how many target images went to each class."""
    notes: list[Notes]
    """By rank."""
    gradient_norm: float
    skipped: bool


class TrainingStep:
    def __init__(self, engine: Any, settings: TrainSettings, ranks: Ranks) -> None:
        self.engine, self.settings, self.ranks = engine, settings, ranks
        self.parameters = list(engine.module.parameters())
        self.buffers = list(engine.module.method.buffers())
        self.classes = engine.module.method.classes
        wire_dtype = torch.bfloat16 if engine.module.bf16 else torch.float32
        self.exchange = GradientExchange(self.parameters, wire_dtype) if ranks.world > 1 else None
        self.names: tuple[list[str], list[str]] = ([], [])
        torch.backends.cudnn.benchmark = True
        if settings.compile:
            compile_backbone(engine.module.backbone)
        self.run = CapturedStep(self._run) if settings.capture and ranks.on_gpu else self._run

    def __call__(
        self, step: int, images: Tensor, labels: Tensor, progress: float, rate_factor: float, notes: Notes
    ) -> Callable[[], Report]:
        """Start step number `step`. Calling the result waits for it, so do that only after starting the next."""
        controls = torch.tensor([progress, rate_factor, *notes], pin_memory=self.ranks.on_gpu)
        packed = self.run(images, labels, controls.to(self.ranks.device, non_blocking=True))
        on_host = packed.to("cpu", non_blocking=True)
        done = torch.cuda.current_stream().record_event() if self.ranks.on_gpu else None

        def report() -> Report:
            if done:
                done.synchronize()
            return self._unpack(step, on_host)

        return report

    def _run(self, images: Tensor, labels: Tensor, controls: Tensor) -> Tensor:
        before = [buffer.clone() for buffer in self.buffers]
        outcome: Outcome = self.engine(images, labels, controls[0])
        self.engine.backward(torch.stack(list(outcome.losses.values())).sum() / self.ranks.world)
        with torch.no_grad():
            riders = self._riders(outcome, controls[2:])
            if self.exchange:
                riders = self.exchange.finish(riders)
            norm = torch.nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None], foreach=True)
            # Both come from sums over all ranks, so all ranks skip together.
            skipped = ~(norm + riders[: len(outcome.losses)].sum()).isfinite()
            self._update_weights(controls[1], norm, skipped)
            for buffer, old in zip(self.buffers, before, strict=True):
                torch.where(skipped, old, buffer, out=buffer)
            return torch.cat([riders, norm[None], skipped[None]])

    def _update_weights(self, rate_factor: Tensor, norm: Tensor, skipped: Tensor) -> None:
        """The fused optimiser clips and skips inside its kernel, through the inputs meant for a loss scaler."""
        optimizer, limit = self.engine.optimizer, self.settings.clip_norm
        for group in optimizer.param_groups:
            torch.mul(rate_factor, group["peak_lr"], out=group["lr"])
        optimizer.grad_scale = (norm / limit).clamp(min=1) if limit else None
        optimizer.found_inf = skipped.float()
        self.engine.step()

    def _riders(self, outcome: Outcome, notes: Tensor) -> Tensor:
        self.names = (list(outcome.losses), list(outcome.observations))
        means = torch.stack([*outcome.losses.values(), *outcome.observations.values()]) / self.ranks.world
        predicted = means.new_zeros(self.classes)
        if outcome.target_logits is not None:
            choices = outcome.target_logits.argmax(1)
            predicted.index_add_(0, choices, predicted.new_ones(len(choices)))
        notes_by_rank = notes.new_zeros(self.ranks.world, len(notes))
        notes_by_rank[self.ranks.rank] = notes
        return torch.cat([means, predicted, notes_by_rank.flatten()])

    def _unpack(self, step: int, packed: Tensor) -> Report:
        sizes = [*map(len, self.names), self.classes, self.ranks.world * len(Notes._fields), 2]
        losses, observations, predicted, notes, verdict = packed.split(sizes)
        norm, skipped = verdict.tolist()
        return Report(
            step,
            dict(zip(self.names[0], losses.tolist(), strict=True)),
            dict(zip(self.names[1], observations.tolist(), strict=True)),
            predicted,
            [Notes(*row) for row in notes.view(self.ranks.world, -1).tolist()],
            norm,
            bool(skipped),
        )
