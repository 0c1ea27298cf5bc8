"""One training step. Its shapes are static and it never waits for the host, so it can be captured."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ltc_scale.config.schema import Resolved
from ltc_scale.distributed.optimizers import DividedOptimizer, Optimizer, WholeOptimizer
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.method.batch import Batch
from ltc_scale.method.interface import Outcome, Updates, write
from ltc_scale.metrics.recorder import Notes, Report
from ltc_scale.training.engine import wire_dtype
from ltc_scale.training.fast_path.acceleration import CapturedStep, compile_backbone, compile_module
from ltc_scale.training.fast_path.rehearsal import FastPath

FIRST_LOSS_SCALE = 2.0**12
"""fp16's. It halves at each overflow, and doubles after 2,000 steps without one."""


class _EarlierBatches(NamedTuple):
    """What a step's batches before the last have left, besides their gradients."""

    log_values: Tensor
    buffers: Updates
    """The method's, each with its value before the step."""


class TrainingStep:
    def __init__(self, engine: Any, config: Resolved, ranks: Ranks, path: FastPath) -> None:
        self.engine, self.config, self.ranks, self.path = engine, config, ranks, path
        learner = engine.module
        self.classes, self.layout = learner.method.classes, learner.layout
        self.optimizer: Optimizer = (
            DividedOptimizer(engine, ranks) if config.train.zero else WholeOptimizer(engine, ranks, wire_dtype(learner))
        )
        self.batches = ranks.world * config.train.accumulate
        """In one step, on all ranks together."""
        self.earlier: _EarlierBatches | None = None
        self.scaler = torch.amp.GradScaler(ranks.device.type, FIRST_LOSS_SCALE, enabled=learner.precision == "fp16")
        self.names: tuple[list[str], list[str]] = ([], [])
        torch.backends.cudnn.benchmark = True
        if path.compiled:
            compile_backbone(learner.backbone, blocks_only=config.train.recompute)
            compile_module(learner.method)
        self.run: Callable[..., Tensor] = self._run

    def prepare(self) -> None:
        """Capture the step, if that is its path, on dry runs that change nothing. Call this before DALI starts."""
        if self.path.captured:
            scale, dry = self.scaler.state_dict(), torch.tensor([0, 0, 1.0, *Notes()], device=self.ranks.device)
            self.run = CapturedStep(self._run, *self.example_batch()[:2], dry)
            self.scaler.load_state_dict(scale)

    def example_batch(self) -> Batch:
        """Noise, in the shape of a real batch."""
        rows, side, device = self.layout.rows, self.config.data.image_size, self.ranks.device
        images = torch.randn(rows, side, side, 3, device=device).permute(0, 3, 1, 2)
        return Batch(images, torch.randint(self.classes, [rows], device=device), self.layout)

    def accumulate(self, batch: Batch, progress: float) -> None:
        """Take a batch that is not the last of its step. It moves the method's buffers, and no weight."""
        controls = self._on_device([progress, *Notes()])
        outcome = self._forward_and_backward(batch, controls[0], last=False)
        with torch.no_grad():
            log_values = self._log_values(outcome, controls[1:])
            if self.earlier:
                self.earlier.log_values.add_(log_values)
            else:
                buffers = [(buffer, buffer.clone()) for buffer in self.engine.module.method.buffers()]
                self.earlier = _EarlierBatches(log_values, buffers)
            write(outcome.updates)

    def __call__(
        self, step: int, batch: Batch, progress: float, rate_factor: float, notes: Notes
    ) -> Callable[[], Report]:
        """Start step number `step`, or its last batch. Calling the result waits for it, so do that only after
        starting the next."""
        packed = self.run(batch.inputs, batch.labels, self._on_device([progress, rate_factor, 0.0, *notes]))
        on_host = packed.to("cpu", non_blocking=True)
        done = torch.cuda.current_stream().record_event() if self.ranks.on_gpu else None

        def report() -> Report:
            if done:
                done.synchronize()
            return self._unpack(step, on_host)

        return report

    def _on_device(self, values: list[float]) -> Tensor:
        return torch.tensor(values, pin_memory=self.ranks.on_gpu).to(self.ranks.device, non_blocking=True)

    def _forward_and_backward(self, batch: Batch, progress: Tensor, *, last: bool) -> Outcome:
        outcome: Outcome = self.engine(batch, progress)
        loss = torch.stack(list(outcome.losses.values())).sum() / self.batches
        self.optimizer.backward(self.scaler.scale(loss), last=last)
        return outcome

    def _run(self, images: Tensor, labels: Tensor, controls: Tensor) -> Tensor:
        progress, rate_factor, dry, notes = controls[0], controls[1], controls[2], controls[3:]
        outcome = self._forward_and_backward(Batch(images, labels, self.layout), progress, last=True)
        earlier, self.earlier = self.earlier, None
        with torch.no_grad():
            log_values = self._log_values(outcome, notes)
            if earlier:
                log_values += earlier.log_values
            log_values, norm = self.optimizer.finish(log_values, self.scaler)
            # Both come from sums over all ranks, so all ranks skip together.
            skipped = ~(norm + log_values[: len(outcome.losses)].sum()).isfinite() | (dry > 0)
            self._update_weights(rate_factor, norm, skipped)
            self.scaler.update()
            for buffer, value in outcome.updates:
                torch.where(skipped, buffer, value, out=buffer)
            for buffer, before in earlier.buffers if earlier else ():
                torch.where(skipped, before, buffer, out=buffer)
            return torch.cat([log_values, norm[None], skipped[None]])

    def _update_weights(self, rate_factor: Tensor, norm: Tensor, skipped: Tensor) -> None:
        """The fused optimiser clips and skips inside its kernel, through the inputs meant for a loss scaler."""
        optimizer, limit = self.optimizer.adam, self.config.train.clip_norm
        for group in optimizer.param_groups:
            torch.mul(rate_factor, group["peak_lr"], out=group["lr"])
        optimizer.grad_scale = (norm / limit).clamp(min=1) if limit else None
        optimizer.found_inf = skipped.float()
        self.engine.step()

    def _log_values(self, outcome: Outcome, notes: Tensor) -> Tensor:
        self.names = (list(outcome.losses), list(outcome.observations))
        means = torch.stack([*outcome.losses.values(), *outcome.observations.values()]) / self.batches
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
            bool(skipped and self.scaler.is_enabled() and losses.isfinite().all()),
        )
