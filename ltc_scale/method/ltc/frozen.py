"""LtC-MSDA on frozen features: a linear classifier learns the sources, and the graph then adapts its answers.

docs/method.md gives the steps and their reasons.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ltc_scale.method.batch import Batch, Features, View
from ltc_scale.method.collective import own_rank, sum_over_ranks, world_size
from ltc_scale.method.interface import Method, Outcome, Predictor
from ltc_scale.method.ltc.graph import KnowledgeGraph, class_sums
from ltc_scale.method.ltc.memory import SAME_IMAGE, TargetMemory
from ltc_scale.method.ltc.pseudo_labels import SHARE_FLOOR
from ltc_scale.method.ltc.settings import MethodSettings
from ltc_scale.method.ltc.target_graph import (
    NEIGHBOURS,
    edge_weights,
    nearest_images,
    spread,
    symmetric_adjacency,
    whitening,
)
from ltc_scale.method.products import linear

LOGIT_SCALE, WEIGHT_PENALTY = 64, 5e-6
SHIFT_ROUNDS, SHIFT_CAUTION = 3, 0.3
FIRST_TRUST, LATER_TRUST = 0.9, 0.5
"""In an image's neighbours: when the classifier's answers spread, and when those of the prototypes do."""
SETTLING_ROUNDS, SHARPNESS = 8, 20
ANCHOR_IMAGES, ANCHOR_SHARE = 1, 0.07
"""In a target prototype, the sources' counts as so many images, plus this share of an average class's."""
LABEL_WEIGHT = 0.75
"""A label that the user gave counts as this share of the images that it stands for."""
MOST_TARGET_IMAGES = 2**18
FLOOR = 1e-9


class FrozenHead(nn.Module):
    centres: Tensor
    """[D, d]: where each domain's features of unit length would have their mean, were its classes even."""
    whitening: Tensor
    target_prototypes: Tensor
    """[K, d], whitened and of unit length."""
    temperature: Tensor

    def __init__(self, features: int, classes: int, domains: int, settings: MethodSettings) -> None:
        super().__init__()
        self.linear = nn.Linear(features, classes)
        nn.init.zeros_(self.linear.weight), nn.init.zeros_(self.linear.bias)
        self.register_buffer("centres", torch.zeros(domains, features))
        self.register_buffer("temperature", torch.ones(()))
        if settings.graph:
            self.graph, self.memory = KnowledgeGraph(features, classes, domains, settings), TargetMemory(features)
            self.register_buffer("whitening", torch.eye(features))
            self.register_buffer("target_prototypes", torch.zeros(classes, features))

    def centred(self, features: Tensor, domains: Tensor | int) -> Tensor:
        return F.normalize(features.float(), dim=1) - self.centres[domains]

    def forward(self, centred: Tensor) -> Tensor:
        return LOGIT_SCALE * linear(F.normalize(centred, dim=1), self.linear.weight, self.linear.bias)

    def whitened(self, centred: Tensor) -> Tensor:
        return F.normalize(linear(centred, self.whitening), dim=1)

    def with_prototypes(self, points: Tensor, chances: Tensor) -> Tensor:
        """Logits [B, K] from an image's edges to the target's prototypes, and from what is believed of it so far."""
        return SHARPNESS * linear(points, self.target_prototypes) + (chances + FLOOR).log()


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
        first_graph = symmetric_adjacency(nearest_images(F.normalize(units - units.mean(0), dim=1), beat))
        given = partial(_with_given_labels, target.labels)
        rough = self._find_target_centre(units, lambda chances: spread(first_graph, given(chances), FIRST_TRUST))
        centred = units - head.centres[-1]
        head.whitening.copy_(whitening(F.normalize(centred, dim=1), rough))
        points, own = head.whitened(centred), head(centred).softmax(1)
        edges = nearest_images(points, beat)
        graph = symmetric_adjacency(edges)
        chances = self._settle(points, lambda chances, trust: spread(graph, given(chances), trust), own, beat)
        chances = F.normalize(given(chances), p=1, dim=1)

        answers = chances.argmax(1)
        agreement = without_labels.get("agreement", float((answers == own.argmax(1)).float().mean()))
        among_neighbours = (answers[edges.ends] == answers[:, None]).float().mean().nan_to_num(1)
        head.temperature.copy_(_temperature((chances + FLOOR).log(), (agreement + among_neighbours) / 2))
        head.memory.keep(target, (chances + FLOOR).log())
        self._fill_graph(domains, centred, answers)
        return {"agreement": agreement}

    def predictor(self, domain: int = -1) -> Predictor:
        head, domain = self.head, domain % self.domains
        if domain < self.domains - 1 or not self.settings.graph:
            return lambda features: (head(head.centred(features, domain)), {})
        memory = head.memory
        units, points = (
            F.normalize(memory.features.float(), dim=1),
            head.whitened(head.centred(memory.features, domain)),
        )

        def predict(features: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            centred = head.centred(features, domain)
            cosines, ends = linear(point := head.whitened(centred), points).topk(min(NEIGHBOURS, len(points)))
            weights = F.normalize(edge_weights(cosines), p=1, dim=1, eps=1e-30)
            answers = memory.answers(ends, self.classes)
            heard = (weights[:, :, None] * answers).sum(1)
            logits = head.with_prototypes(point, head(centred).softmax(1).lerp(heard, LATER_TRUST))
            # An image that was adapted to keeps the answer that the whole graph gave it.
            is_known = (F.normalize(features.float(), dim=1) * units[ends[:, 0]]).sum(1, keepdim=True) > SAME_IMAGE
            return torch.where(is_known, (answers[:, 0] + FLOOR).log(), logits) / head.temperature, {}

        return predict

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

    def _settle(
        self, points: Tensor, smooth: Callable[[Tensor, float], Tensor], own: Tensor, beat: Callable[[], None]
    ) -> Tensor:
        """The target's prototypes (equation 2) and its images' answers [N, K], in turn."""
        chances = believed = smooth(own, FIRST_TRUST)
        # Unless it grew with the target, the prototype of an absent class would drift into another's images.
        anchors = (ANCHOR_IMAGES + ANCHOR_SHARE * len(points) / self.classes) * self.head.whitened(self.class_means)
        for _ in range(SETTLING_ROUNDS):
            self.head.target_prototypes.copy_(F.normalize(chances.T @ points + anchors, dim=1))
            chances = smooth(self.head.with_prototypes(points, believed).softmax(1), LATER_TRUST)
            beat()
        return chances

    def _fill_graph(self, domains: Sequence[Features], centred: Tensor, answers: Tensor) -> None:
        """Equations 5 and 6 on the prototypes of all domains, for the report and for comparing ranks."""
        sums, counts = self._source_sums(domains)
        sums = (sums - counts * self.head.centres[:-1, None]).flatten(0, 1)
        own_sums, own_counts = class_sums(centred, answers, torch.ones_like(centred[:, 0]), self.classes)
        distances = (F.normalize(centred, dim=1) - F.normalize(own_sums, dim=1)[answers]).square().sum()
        scatter = torch.stack([distances, own_counts.sum()])
        self.head.graph.replace(torch.cat([sums, own_sums]), torch.cat([counts.flatten(), own_counts]), scatter)


def _with_given_labels(labels: Tensor, chances: Tensor) -> Tensor:
    """Rows of labelled images hold their label, and sum to more than 1."""
    if not len(rows := (labels >= 0).nonzero()[:, 0]):
        return chances
    weight = max(1.0, LABEL_WEIGHT * len(labels) / max(len(rows), chances.shape[1]))
    return chances.index_copy(0, rows, weight * F.one_hot(labels[rows], chances.shape[1]).to(chances))


def _temperature(logits: Tensor, accuracy: Tensor) -> Tensor:
    """The one, from 1 up, at which the mean confidence is the accuracy that is expected."""
    low, high = logits.new_ones(()), logits.new_full((), 16)
    for _ in range(12):
        middle = (low * high).sqrt()
        low, high = (middle, high) if (logits / middle).softmax(1).amax(1).mean() > accuracy else (low, middle)
    return low
