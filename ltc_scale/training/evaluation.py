"""Scoring a model on all ranks, after fitting its statistics to its weights."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ltc_scale.backbones.domain_norm import measuring, norm_layers, use_domain
from ltc_scale.data.features import FeatureSource, in_batches
from ltc_scale.data.reader import ImageSet
from ltc_scale.data.source import ImageSource, Source
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.inference.scoring import Confusion, Tally, tally
from ltc_scale.method.batch import Features
from ltc_scale.method.interface import MOST_REMEMBERED
from ltc_scale.metrics.recorder import Scores
from ltc_scale.training.feature_pass import features_of_all_ranks
from ltc_scale.training.learner import Learner

REFRESH_IMAGES_PER_CLASS = 20
MIN_REFRESH_IMAGES = 400


class Studied(NamedTuple):
    images: ImageSet
    features: Features


@dataclass(frozen=True)
class Evaluator:
    source: Source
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
        studied = self._studied(model, limit)
        observations = self._adapt(model, studied, limit)
        tallies = {
            domain: self._tally(model, number, images.select(slice(limit)), studied)
            for number, (domain, images) in enumerate(self.scoring.items())
        }
        model.precision = precision
        target = list(tallies.values())[-1]
        return Scores(
            {domain: Confusion([], each.pairs).accuracy() for domain, each in tallies.items() if each.pairs},
            {domain: each.pairs.total() or int(each.sums.get("images", 0)) for domain, each in tallies.items()},
            target.label_free_score(),
            observations | target.observations(),
            target.shares(),
        )

    def refresh(self, model: Learner, steps_done: int, limit: int | None) -> None:
        """Take BatchNorm statistics, prototypes and σ anew with these weights, in a bounded pass of training batches.

        The pass is augmented as training is: those are the statistics that the weights have learnt to expect.
        """
        wanted = max(MIN_REFRESH_IMAGES, REFRESH_IMAGES_PER_CLASS * model.method.classes)
        per_step = self.source.layout.size * self.ranks.world
        steps = min(steps_done, math.ceil(min(wanted, limit or wanted) / per_step))
        positions = range(self.ranks.rank * self.source.layout.size, steps * per_step, per_step)
        batches = []
        with measuring(model.backbone):
            for batch in self.source.training(positions):
                batches.append(batch._replace(inputs=model.features(batch.inputs)))
                self.beat()
        if statistics := measured_statistics(model):
            sizes = [tensor.numel() for tensor in statistics]
            means = self.ranks.sum(torch.cat([tensor.flatten() for tensor in statistics])) / self.ranks.world
            for tensor, mean in zip(statistics, means.split(sizes), strict=True):
                tensor.copy_(mean.view_as(tensor))
        model.method.refresh(batches)

    def _studied(self, model: Learner, limit: int | None) -> Studied | None:
        """At the end of fine-tuning, if the method keeps target images: those, through the final backbone."""
        source, kept = self.source, model.method.remembered()
        if limit is not None or not (kept and isinstance(source, ImageSource) and source.layout.target_views):
            return None
        use_domain(model.backbone, -1)
        images, ranks = source.domains[-1].select(slice(MOST_REMEMBERED)), self.ranks
        own = images.select(slice(ranks.rank, None, ranks.world))
        rows: list[Tensor] = []
        for pixels in source.whole(own):
            rows += model.features(pixels).half()
            self.beat()
        features = features_of_all_ranks(images, own.digests(), rows, kept[1].shape[1], ranks)
        # They are kept in float16. If that overflows, the head answers alone, and the training is not lost.
        return Studied(images, features) if features.values.isfinite().all() else None

    def _adapt(self, model: Learner, studied: Studied | None, limit: int | None) -> dict[str, float]:
        if isinstance(self.source, FeatureSource):
            *sources, target = self.source.domains
            domains = [*sources, Features(*(tensor[:limit] for tensor in target))]
        elif studied:
            domains = [studied.features]
        else:
            return {}
        observations = model.method.adapt(domains, self.beat)
        # Every rank has worked it out, but a GPU's sums differ in their last bits.
        self.ranks.copy_from_first(model.method.buffers())
        return self.ranks.gather(observations)[0]

    def _tally(self, model: Learner, domain: int, images: ImageSet, studied: Studied | None) -> Tally:
        """Ranks take disjoint stretches, so each image counts once and nothing is padded."""
        use_domain(model.backbone, domain)
        own = images.select(np.array_split(np.arange(len(images)), self.ranks.world)[self.ranks.rank])
        features: Iterable[Tensor] = map(model.features, self.source.whole(own))
        if studied and (rows := studied.images.rows_of(own)) is not None:
            features = in_batches(studied.features, rows)
        first, *others = self.ranks.gather(
            tally(model.method.predictor(domain), features, own.labels.tolist(), lambda _: self.beat())
        )
        return sum(others, first)


def measured_statistics(model: Learner) -> list[Tensor]:
    layers = [layer for layer in norm_layers(model.backbone) if not layer.frozen]
    return [tensor for layer in layers for tensor in (layer.means, layer.variances)]
