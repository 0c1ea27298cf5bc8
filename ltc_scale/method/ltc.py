"""Equation 18, with self-training: the losses of one step."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ltc_scale.method.base import Method, Outcome
from ltc_scale.method.collective import sum_over_ranks, world_size
from ltc_scale.method.head import Answer, BatchStatistics, Knowledge, LtCHead, neighbour_weight
from ltc_scale.method.losses import edge_loss, entropy, source_loss
from ltc_scale.method.pseudo_labels import PseudoLabeller, PseudoLabels
from ltc_scale.method.settings import MethodSettings


class Reading(NamedTuple):
    """A batch as the graph saw it before its update. Afterwards, an image's label would leak through its prototype."""

    answer: Answer
    pseudo: PseudoLabels
    statistics: BatchStatistics


class LtC(Method):
    def __init__(self, features: int, classes: int, domains: int, settings: MethodSettings) -> None:
        super().__init__(features, classes, domains, settings)
        self.labeller = PseudoLabeller(classes, settings)

    def forward(self, features: Tensor, labels: Tensor, progress: Tensor) -> Outcome:
        settings, ramp = self.settings, self.ramp(progress)
        sources, weak, strong = self._rows(labels)
        images = len(features[weak]) * world_size()
        losses, observations = {}, {}
        if isinstance(self.head, LtCHead):
            answer, pseudo, statistics = self._read(self.head, features, labels)
            logits = answer.logits
            observations = self._observe(answer, labels)
            if settings.edge_weight:
                losses["edge"] = settings.edge_weight * self._edge_loss(self.head, answer, labels, pseudo, ramp)
            pseudo_statistics, *totals = sum_over_ranks(pseudo.statistics, *statistics)
            graph_losses, updates = self.head.absorb(BatchStatistics(*totals), images * self.domains)
            losses |= graph_losses
        else:
            logits, updates = self.head(features), ()
            pseudo = self.labeller(logits[weak].softmax(1), labels)
            (pseudo_statistics,) = sum_over_ranks(pseudo.statistics)
        running = self.labeller.advanced(pseudo_statistics, images)

        prior = self.labeller.source_log_prior(running) if settings.balance_sources else 0
        losses["source"] = source_loss(logits[sources] + prior, labels)
        if settings.entropy_weight:
            losses["entropy"] = settings.entropy_weight * ramp * entropy(logits[weak]).mean()
        if settings.self_training_weight:
            errors = F.cross_entropy(logits[strong], pseudo.labels, reduction="none")
            losses["self_training"] = settings.self_training_weight * ramp * (errors * pseudo.accepted).mean()
        observations["pseudo_label_rate"] = pseudo.accepted.float().mean()
        return Outcome(losses, observations, logits[weak], [*updates, (self.labeller.running, running)])

    @torch.no_grad()
    def refresh(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Replace the prototypes and σ with those of these features and labels, from all ranks."""
        if not isinstance(self.head, LtCHead):
            return
        batches = list(batches)
        # σ comes from distances to the prototypes, so a second round measures it on those of the first.
        for _ in range(2):
            knowledge = self.head.knowledge()
            readings = (self._read(self.head, features, labels, knowledge) for features, labels in batches)
            totals = list(next(readings).statistics)
            for reading in readings:
                torch._foreach_add_(totals, list(reading.statistics))
            sums, counts, _, spread = sum_over_ranks(*totals)
            self.head.graph.replace(sums, counts, spread)

    def _rows(self, labels: Tensor) -> tuple[slice, slice, slice]:
        """Where a batch holds the sources, the target's weak view and its strong view."""
        end_of_weak = len(labels) // (self.domains - 1) * self.domains
        return slice(len(labels)), slice(len(labels), end_of_weak), slice(end_of_weak, None)

    def _read(self, head: LtCHead, features: Tensor, labels: Tensor, knowledge: Knowledge | None = None) -> Reading:
        _, weak, _ = self._rows(labels)
        answer = head.answer(features, knowledge)
        with torch.no_grad():
            votes = answer.log_weights[weak].unflatten(1, (self.domains, self.classes)).logsumexp(1).softmax(1)
            pseudo = self.labeller(answer.logits[weak].softmax(1).lerp(votes, self.settings.vote), labels)
        known = torch.cat([labels, torch.where(pseudo.accepted, pseudo.labels, -1)])
        domains = torch.arange(weak.stop, device=labels.device) // len(pseudo.labels)
        statistics = head.statistics(features[: weak.stop], domains, known, answer.distances[: weak.stop])
        return Reading(answer, pseudo, statistics)

    def _edge_loss(self, head: LtCHead, answer: Answer, labels: Tensor, pseudo: PseudoLabels, ramp: Tensor) -> Tensor:
        sources, _, strong = self._rows(labels)
        seen = head.graph.seen.view(self.domains, self.classes)
        loss = edge_loss(answer.log_weights[sources], labels, seen).mean()
        if self.settings.self_training_weight:
            loss = loss + ramp * (edge_loss(answer.log_weights[strong], pseudo.labels, seen) * pseudo.accepted).mean()
        return loss

    @torch.no_grad()
    def _observe(self, answer: Answer, labels: Tensor) -> dict[str, Tensor]:
        sources, weak, _ = self._rows(labels)
        weights = answer.edges.dense(self.domains * self.classes)[sources]
        by_class = F.normalize(weights.unflatten(1, (self.domains, self.classes)).sum(1), p=1, dim=1, eps=1e-30)
        return {
            "neighbour_weight": neighbour_weight(answer.edges)[: weak.stop].mean(),
            "own_class_share": by_class.gather(1, labels[:, None]).mean(),
        }
