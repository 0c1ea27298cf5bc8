"""The target's own images as nodes: they correct a classifier's answers, and new images listen to them.

docs/method.md gives the steps and their reasons.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ltc_scale.method.batch import Features
from ltc_scale.method.ltc.memory import SAME_IMAGE, TargetMemory, take_stored_sizes
from ltc_scale.method.ltc.spreading import (
    NEIGHBOURS,
    edge_weights,
    nearest_images,
    spread,
    symmetric_adjacency,
    whitening,
)
from ltc_scale.method.products import linear

FIRST_TRUST, LATER_TRUST = 0.9, 0.5
"""In an image's neighbours: when the classifier's answers spread, and when those of the prototypes do."""
SETTLING_ROUNDS, SHARPNESS = 8, 20
ANCHOR_IMAGES, ANCHOR_SHARE = 1, 0.07
"""In a target prototype, the sources' counts as so many images, plus this share of an average class's."""
LABEL_WEIGHT = 0.75
"""A label that the user gave counts as this share of the images that it stands for."""
FLOOR = 1e-9

Listener = Callable[[Tensor, Tensor], Tensor]
"""From features [B, d] and the classifier's probabilities [B, K] to logits."""


class TargetGraph(nn.Module):
    """It is empty until `settle`. Its features are centred: of unit length, less their domain's centre."""

    whitening: Tensor
    target_prototypes: Tensor
    """[K, d], whitened and of unit length."""
    temperature: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.memory = TargetMemory(features)
        self.register_buffer("whitening", torch.zeros(0, features))
        self.register_buffer("target_prototypes", torch.zeros(0, features))
        self.register_buffer("temperature", torch.ones(()))
        self.register_load_state_dict_pre_hook(partial(take_stored_sizes, ("whitening", "target_prototypes")))

    def whitened(self, centred: Tensor) -> Tensor:
        return F.normalize(linear(centred, self.whitening), dim=1)

    def settle(
        self,
        target: Features,
        centre: Tensor,
        own: Tensor,
        rough: Tensor,
        class_means: Tensor,
        beat: Callable[[], None],
        agreement: float | None = None,
    ) -> tuple[Tensor, float]:
        """From the classifier's probabilities [N, K], a `rough` guess at the outcome, and the sources' centred
        prototypes [K, d]. Returns each image's class, and how often that is the classifier's, unless that is given."""
        centred = F.normalize(target.values.float(), dim=1) - centre
        self.whitening = whitening(F.normalize(centred, dim=1), rough)
        points = self.whitened(centred)
        edges = nearest_images(points, beat)
        smooth = partial(_spread_with_labels, symmetric_adjacency(edges), target.labels)

        chances = believed = smooth(own, FIRST_TRUST)
        # Unless it grew with the target, the prototype of an absent class would drift into another's images.
        anchors = (ANCHOR_IMAGES + ANCHOR_SHARE * len(points) / len(class_means)) * self.whitened(class_means)
        for _ in range(SETTLING_ROUNDS):
            self.target_prototypes = F.normalize(chances.T @ points + anchors, dim=1)
            chances = smooth(self._with_prototypes(points, believed).softmax(1), LATER_TRUST)
            beat()
        logits = (F.normalize(_with_given_labels(target.labels, chances), p=1, dim=1) + FLOOR).log()

        answers = logits.argmax(1)
        agreement = float((answers == own.argmax(1)).float().mean()) if agreement is None else agreement
        among_neighbours = (answers[edges.ends] == answers[:, None]).float().mean().nan_to_num(1)
        self.temperature.copy_(_temperature(logits, (agreement + among_neighbours) / 2))
        self.memory.keep(target, logits)
        return answers, agreement

    def listener(self, centre: Tensor) -> Listener:
        memory = self.memory
        points = self.whitened(F.normalize(memory.features.float(), dim=1) - centre)

        def listen(features: Tensor, own: Tensor) -> Tensor:
            units = F.normalize(features.float(), dim=1)
            cosines, ends = linear(point := self.whitened(units - centre), points).topk(min(NEIGHBOURS, len(points)))
            weights = F.normalize(edge_weights(cosines), p=1, dim=1, eps=1e-30)
            answers = memory.answers(ends, own.shape[1])
            logits = self._with_prototypes(point, own.lerp((weights[:, :, None] * answers).sum(1), LATER_TRUST))
            # An image that was adapted to keeps the answer that the whole graph gave it.
            nearest = F.normalize(memory.features[ends[:, 0]].float(), dim=1)
            is_known = (units * nearest).sum(1, keepdim=True) > SAME_IMAGE
            return torch.where(is_known, (answers[:, 0] + FLOOR).log(), logits) / self.temperature

        return listen

    def _with_prototypes(self, points: Tensor, chances: Tensor) -> Tensor:
        """Logits [B, K] from an image's edges to the target's prototypes, and from what is believed of it so far."""
        return SHARPNESS * linear(points, self.target_prototypes) + (chances + FLOOR).log()


def rough_spreading(target: Features, beat: Callable[[], None]) -> Callable[[Tensor], Tensor]:
    """Of probabilities [N, K], along edges that need no centre and no whitening."""
    units = F.normalize(target.values.float(), dim=1)
    graph = symmetric_adjacency(nearest_images(F.normalize(units - units.mean(0), dim=1), beat))
    return partial(_spread_with_labels, graph, target.labels, trust=FIRST_TRUST)


def _spread_with_labels(graph: Tensor, labels: Tensor, chances: Tensor, trust: float) -> Tensor:
    return spread(graph, _with_given_labels(labels, chances), trust)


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
