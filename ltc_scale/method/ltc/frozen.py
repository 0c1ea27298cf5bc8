"""LtC-MSDA on frozen features: a linear classifier learns the sources, and the graph then adapts its answers.

docs/method.md gives the steps and their reasons.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ltc_scale.method.batch import Batch, Features, View
from ltc_scale.method.collective import own_rank, sum_over_ranks, world_size
from ltc_scale.method.interface import Method, Outcome, Predictor
from ltc_scale.method.ltc.graph import KnowledgeGraph, class_sums
from ltc_scale.method.ltc.pseudo_labels import SHARE_FLOOR
from ltc_scale.method.ltc.settings import MethodSettings
from ltc_scale.method.ltc.target_graph import FLOOR, TargetGraph, rough_spreading
from ltc_scale.method.products import linear

LOGIT_SCALE, WEIGHT_PENALTY = 64, 5e-6
SHIFT_ROUNDS, SHIFT_CAUTION = 3, 0.3
MOST_TARGET_IMAGES = 2**18


class FrozenHead(TargetGraph):
    centres: Tensor
    """[D, d]: where each domain's features of unit length would have their mean, were its classes even."""

    def __init__(self, features: int, classes: int, domains: int, settings: MethodSettings) -> None:
        super().__init__(features)
        self.linear = nn.Linear(features, classes)
        nn.init.zeros_(self.linear.weight), nn.init.zeros_(self.linear.bias)
        self.register_buffer("centres", torch.zeros(domains, features))
        if settings.graph:
            self.graph = KnowledgeGraph(features, classes, domains, settings)

    def centred(self, features: Tensor, domains: Tensor | int) -> Tensor:
        return F.normalize(features.float(), dim=1) - self.centres[domains]

    def forward(self, centred: Tensor) -> Tensor:
        return LOGIT_SCALE * linear(F.normalize(centred, dim=1), self.linear.weight, self.linear.bias)


class FrozenLtC(Method):
    trains_on_features = True
    head: FrozenHead
    class_means: Tensor
    """[K, d]: the sources' prototypes, each less its domain's centre, averaged over the domains."""
    log_prior: Tensor

    def __init__(self, features: int, classes: int, domains: int, settings: MethodSettings) -> None:
        super().__init__(features, classes, domains, settings)
        self.nodes = domains * classes if settings.graph else 0
        self.register_buffer("class_means", torch.zeros(classes, features))
        self.register_buffer("log_prior", torch.zeros(classes))

    @classmethod
    def target_views(cls, settings: MethodSettings) -> tuple[View, ...]:
        return ()

    def build_head(self, features: int) -> nn.Module:
        return FrozenHead(features, self.classes, self.domains, self.settings)

    def forward(self, batch: Batch, progress: Tensor) -> Outcome:
        logits = self.head(self.head.centred(batch.inputs, batch.layout.domain_of_row(batch.labels.device)))
        penalty = WEIGHT_PENALTY * (LOGIT_SCALE * self.head.linear.weight).square().sum()
        return Outcome({"source": F.cross_entropy(logits + self.log_prior, batch.labels), "weights": penalty}, {}, None)

    @torch.no_grad()
    def study(self, domains: Sequence[Features]) -> None:
        """A prototype is taken as its class's mean plus its domain's centre, which allows for missing classes."""
        sums, counts = self._source_sums(domains)
        prototypes, seen = sums / counts.clamp(min=1), (counts > 0).float()
        means = torch.zeros_like(self.class_means)
        for _ in range(10):
            centres = ((prototypes - means) * seen).sum(1, keepdim=True) / seen.sum(1, keepdim=True)
            means = ((prototypes - centres) * seen).sum(0) / seen.sum(0).clamp(min=1)
        self.class_means.copy_(means)
        self.head.centres.copy_(torch.cat([centres[:, 0], centres.mean(0)]))
        if self.settings.balance_sources:
            self.log_prior.copy_((self.classes * F.normalize(counts[..., 0], p=1, dim=1).mean(0) + SHARE_FLOOR).log())

    @torch.no_grad()
    def adapt(self, domains: Sequence[Features], beat: Callable[[], None]) -> dict[str, float]:
        head, target = self.head, Features(*(tensor[:MOST_TARGET_IMAGES] for tensor in domains[-1]))
        units = F.normalize(target.values.float(), dim=1)
        if not self.settings.graph:
            self._find_target_centre(units, lambda chances: chances)
            return {}
        # Labels that mend whole groups would pass for a poor fit, and lower the confidence as the accuracy rises.
        unlabelled = [*domains[:-1], target._replace(labels=torch.full_like(target.labels, -1))]
        without_labels = self.adapt(unlabelled, beat) if (target.labels >= 0).any() else {}
        rough = self._find_target_centre(units, rough_spreading(target, beat))
        centred = units - head.centres[-1]
        own, known = head(centred).softmax(1), without_labels.get("agreement")
        answers, agreement = head.settle(target, head.centres[-1], own, rough, self.class_means, beat, known)
        self._fill_graph(domains, centred, answers)
        return {"agreement": agreement}

    def predictor(self, domain: int = -1) -> Predictor:
        head, domain = self.head, domain % self.domains
        if domain < self.domains - 1 or not self.settings.graph:
            return lambda features: (head(head.centred(features, domain)), {})
        listen = head.listener(head.centres[-1])
        return lambda features: (listen(features, head(head.centred(features, domain)).softmax(1)), {})

    def unadapted(self) -> Predictor:
        centre = self.head.centres[:-1].mean(0)
        return lambda features: (self.head(F.normalize(features.float(), dim=1) - centre), {})

    def points(self, features: Tensor) -> Tensor:
        return self.head.whitened(self.head.centred(features, -1)) if self.settings.graph else super().points(features)

    def remembered(self) -> tuple[Tensor, Tensor] | None:
        return (self.head.memory.digests, self.head.memory.features) if self.settings.graph else None

    def adjacency(self) -> Tensor:
        return self.head.graph.adjacency()

    def _source_sums(self, domains: Sequence[Features]) -> tuple[Tensor, Tensor]:
        """Equation 1's sums [D − 1, K, d] and counts [D − 1, K, 1]. Each rank adds its part of the images."""
        parts = []
        for source in domains[:-1]:
            values, labels = (tensor[own_rank() :: world_size()] for tensor in source[:2])
            parts.append(
                class_sums(F.normalize(values.float(), dim=1), labels, torch.ones_like(labels).float(), self.classes)
            )
        sums, counts = sum_over_ranks(*map(torch.stack, zip(*parts, strict=True)))
        return sums, counts[..., None]

    def _find_target_centre(self, units: Tensor, smooth: Callable[[Tensor], Tensor]) -> Tensor:
        """The target's mean differs from the sources' by its style, which must go, and by its class shares, which must
        stay. Returns the last guesses [N, K]."""
        head, source_centre = self.head, self.head.centres[:-1].mean(0)
        offset, style = units.mean(0) - source_centre, torch.zeros_like(source_centre)
        for _ in range(SHIFT_ROUNDS):
            guesses = smooth(head(units - source_centre - style).softmax(1)).argmax(1)
            shares = guesses.bincount(minlength=self.classes) / len(guesses)
            expected = shares @ self.class_means
            varying = self.class_means[guesses] - expected
            # How much of the sources' class structure the target shows. Without it, poor first guesses run away.
            found = (units * varying).sum(1).mean() + SHIFT_CAUTION * offset @ expected
            gain = found / (varying.square().sum(1).mean() + SHIFT_CAUTION * expected @ expected + FLOOR)
            # With few classes, their own quirks cannot be told from the domain's style, so less is taken away.
            style = (offset - gain.clamp(0, 1) * expected) / (1 + shares @ shares)
        head.centres[-1] = source_centre + style
        return smooth(head(units - head.centres[-1]).softmax(1))

    def _fill_graph(self, domains: Sequence[Features], centred: Tensor, answers: Tensor) -> None:
        """Equations 5 and 6 on the prototypes of all domains, for the report and for comparing ranks."""
        sums, counts = self._source_sums(domains)
        sums = (sums - counts * self.head.centres[:-1, None]).flatten(0, 1)
        own_sums, own_counts = class_sums(centred, answers, torch.ones_like(centred[:, 0]), self.classes)
        distances = (F.normalize(centred, dim=1) - F.normalize(own_sums, dim=1)[answers]).square().sum()
        scatter = torch.stack([distances, own_counts.sum()])
        self.head.graph.replace(torch.cat([sums, own_sums]), torch.cat([counts.flatten(), own_counts]), scatter)
