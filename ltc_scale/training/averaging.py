"""The moving average of the weights: this, not the live network, is scored and saved."""

import copy

import torch

from ltc_scale.training.learner import Learner

UPDATES_PER_HORIZON = 16


class WeightAverage:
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
        for own, live in zip(self.model.buffers(), self.live.buffers(), strict=True):
            own.copy_(live)
        return self.model

    @torch.no_grad()
    def _move(self, share: float) -> None:
        torch._foreach_lerp_(list(self.model.parameters()), list(self.live.parameters()), share)
