"""Scoring a model on all ranks, after fitting its statistics to its weights."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ltc_scale.backbones.domain_norm import measuring, norm_layers, use_domain
from ltc_scale.data.orders import BalancedOrders, plain_order
from ltc_scale.data.pipeline import Loader
from ltc_scale.data.reader import ImageSet
from ltc_scale.method.head import LtCHead, neighbour_weight
from ltc_scale.method.losses import entropy
from ltc_scale.method.ltc import LtC
from ltc_scale.method.scores import information_score
from ltc_scale.training.learner import Learner
from ltc_scale.training.ranks import Ranks

REFRESH_IMAGES_PER_CLASS = 20
MIN_REFRESH_IMAGES = 400


class Scores(NamedTuple):
    accuracy: dict[str, float]
    """In percent, for each domain that has labels to score on."""
    images: dict[str, int]
    """Those that the accuracy is of; for a domain with no labels, all."""
    target_score: float
    """Needs no labels."""
    target_neighbour_weight: float | None


@dataclass(frozen=True)
class Evaluator:
    loader: Loader
    orders: BalancedOrders
    scoring: dict[str, ImageSet]
    """By domain, the target last."""
    ranks: Ranks
    beat: Callable[[], None]

    @torch.no_grad()
    def __call__(self, model: Learner, steps_done: int, limit: int | None) -> Scores:
        """Score the first `limit` images of each domain, which are a fair sample, or all of them."""
        self.refresh(model, steps_done, limit)
        # On a CPU, float32 costs little here, and gives the answers that `predict` will give.
        precision = model.precision
        model.precision = precision if self.ranks.on_gpu else "float32"
        totals = {
            domain: self._totals(model, number, images.select(slice(limit)))
            for number, (domain, images) in enumerate(self.scoring.items())
        }
        model.precision = precision
        target = list(totals.values())[-1]
        means = target[3:] / target[0]
        return Scores(
            {domain: 100 * float(total[2] / total[1]) for domain, total in totals.items() if total[1]},
            {domain: int(total[1] or total[0]) for domain, total in totals.items()},
            information_score(means[2:], means[1]),
            float(means[0]) if isinstance(model.method.head, LtCHead) else None,
        )

    def refresh(self, model: Learner, steps_done: int, limit: int | None) -> None:
        """Take BatchNorm statistics, prototypes and σ anew with these weights, in a bounded pass of training batches.

        The pass is augmented as training is: those are the statistics that the weights have learnt to expect.
        """
        wanted = max(MIN_REFRESH_IMAGES, REFRESH_IMAGES_PER_CLASS * model.method.classes)
        per_step = self.orders.per_domain * self.ranks.world
        steps = min(steps_done, math.ceil(min(wanted, limit or wanted) / per_step))
        positions = range(self.ranks.rank * self.orders.per_domain, steps * per_step, per_step)
        batches = []
        with measuring(model.backbone):
            for images, labels in self.loader.batches(self.orders.at, positions, self.orders.view_count, augment=True):
                batches.append((model.features(images), labels))
                self.beat()
        if statistics := measured_statistics(model):
            sizes = [tensor.numel() for tensor in statistics]
            means = self.ranks.sum(torch.cat([tensor.flatten() for tensor in statistics])) / self.ranks.world
            for tensor, mean in zip(statistics, means.split(sizes), strict=True):
                tensor.copy_(mean.view_as(tensor))
        if isinstance(model.method, LtC):
            model.method.refresh(batches)

    def _totals(self, model: Learner, domain: int, images: ImageSet) -> Tensor:
        """Over all ranks: images, labelled images, right answers, neighbour weight, entropy, probabilities [K]."""
        use_domain(model.backbone, domain)
        head = model.method.head
        knowledge = head.knowledge() if isinstance(head, LtCHead) else None
        totals = torch.zeros(5 + model.method.classes, dtype=torch.float64, device=self.ranks.device)
        for pixels, labels in self._own_batches(images):
            features = model.features(pixels)
            if isinstance(head, LtCHead):
                answer = head.answer(features, knowledge)
                logits, heard = answer.logits, neighbour_weight(answer.edges)
            else:
                logits, heard = head(features), features.new_zeros(len(labels))
            columns = [torch.ones_like(heard), labels >= 0, logits.argmax(1) == labels, heard, entropy(logits)]
            totals += torch.cat([torch.stack(columns, dim=1), logits.softmax(1)], dim=1).sum(0)
            self.beat()
        return self.ranks.sum(totals)

    def _own_batches(self, images: ImageSet) -> Iterator[tuple[Tensor, Tensor]]:
        """Ranks take disjoint stretches, so each image counts once and nothing is padded."""
        rows = np.array_split(np.arange(len(images)), self.ranks.world)[self.ranks.rank]
        size = self.orders.view_count
        parts = [rows[start : start + size] for start in range(0, len(rows), size)]
        return self.loader.batches(partial(plain_order, images), parts, size, augment=False) if parts else iter(())


def measured_statistics(model: Learner) -> list[Tensor]:
    layers = [layer for layer in norm_layers(model.backbone) if not layer.frozen]
    return [tensor for layer in layers for tensor in (layer.means, layer.variances)]
