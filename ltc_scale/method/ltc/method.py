"""Equation 18, with self-training: the losses of one step."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ltc_scale.method.batch import Batch, Features, View
from ltc_scale.method.collective import sum_over_ranks, world_size
from ltc_scale.method.interface import Method, Outcome, Predictor
from ltc_scale.method.ltc.closing import ClosingGraph
from ltc_scale.method.ltc.frozen import FrozenLtC
from ltc_scale.method.ltc.head import Answer, BatchStatistics, Knowledge, LtCHead, neighbour_weight
from ltc_scale.method.ltc.losses import edge_loss
from ltc_scale.method.ltc.pseudo_labels import PseudoLabeller, PseudoLabels
from ltc_scale.method.ltc.settings import MethodSettings
from ltc_scale.method.scores import entropy

WAIT_FOR_SHARES = 0.4
"""Over the number of classes, the share of the run before self-training starts. It would make a false split of one
large class come true, and the fewer the classes, the likelier that is."""
ANSWERED_TOGETHER = 512


class Reading(NamedTuple):
    """A batch as the graph saw it before its update. Afterwards, an image's label would leak through its prototype."""

    answer: Answer
    pseudo: PseudoLabels
    statistics: BatchStatistics


class LtC(Method):
    def __init__(self, features: int, classes: int, domains: int, settings: MethodSettings) -> None:
        super().__init__(features, classes, domains, settings)
        self.labeller = PseudoLabeller(classes, settings)
        self.nodes = domains * classes if settings.graph else 0

    @classmethod
    def target_views(cls, settings: MethodSettings) -> tuple[View, ...]:
        return ("weak", "strong") if settings.self_training_weight else ("mixed",)

    @classmethod
    def on_frozen_features(cls) -> type[Method]:
        return FrozenLtC

    def build_head(self, features: int) -> nn.Module:
        """Without the graph, the same two layers classify each image alone."""
        if not self.settings.graph:
            return super().build_head(features)
        head = LtCHead(features, self.classes, self.domains, self.settings)
        if self.settings.target_graph:
            head.target_graph = ClosingGraph(features, self.classes)
        return head

    def forward(self, batch: Batch, progress: Tensor) -> Outcome:
        settings, ramp, features, layout = self.settings, self.ramp(progress), batch.inputs, batch.layout
        sources, weak, images = layout.sources, layout.target(), layout.size * world_size()
        labels = batch.labels[sources]
        losses, observations = {}, {}
        if isinstance(self.head, LtCHead):
            answer, pseudo, statistics = self._read(self.head, batch)
            logits = answer.logits
            observations = self._observe(answer, batch)
            if settings.edge_weight:
                losses["edge"] = settings.edge_weight * self._edge_loss(self.head, answer, batch, pseudo, ramp)
            pseudo_statistics, *totals = sum_over_ranks(pseudo.statistics, *statistics)
            graph_losses, updates = self.head.absorb(BatchStatistics(*totals), images * self.domains)
            losses |= graph_losses
        else:
            logits, updates = self.head(features), ()
            pseudo = self._label(logits[weak].softmax(1), batch)
            (pseudo_statistics,) = sum_over_ranks(pseudo.statistics)
        running = self.labeller.advanced(pseudo_statistics, images)

        prior = self.labeller.source_log_prior(running) if settings.balance_sources else 0
        # Equation 16. Every source has the same number of images, so the mean of their means is the mean.
        losses["source"] = F.cross_entropy(logits[sources] + prior, labels)
        if settings.entropy_weight:
            losses["entropy"] = settings.entropy_weight * ramp * entropy(logits[weak]).mean()
        if settings.self_training_weight:
            errors = F.cross_entropy(logits[layout.target("strong")], pseudo.labels, reduction="none")
            losses["self_training"] = settings.self_training_weight * ramp * (errors * pseudo.accepted).mean()
        observations["pseudo_label_rate"] = pseudo.accepted.float().mean()
        return Outcome(losses, observations, logits[weak], [*updates, (self.labeller.running, running)])

    @torch.no_grad()
    def refresh(self, batches: Iterable[Batch]) -> None:
        """Replace the prototypes and σ with those of these features and labels, from all ranks."""
        if not isinstance(self.head, LtCHead):
            return
        batches = list(batches)
        # σ comes from distances to the prototypes, so a second round measures it on those of the first.
        for _ in range(2):
            knowledge = self.head.knowledge()
            readings = (self._read(self.head, batch, knowledge) for batch in batches)
            totals = list(next(readings).statistics)
            for reading in readings:
                torch._foreach_add_(totals, list(reading.statistics))
            sums, counts, _, spread = sum_over_ranks(*totals)
            self.head.graph.replace(sums, counts, spread)

    @torch.no_grad()
    def adapt(self, domains: Sequence[Features], beat: Callable[[], None]) -> dict[str, float]:
        head, target = self.head, domains[-1]
        assert isinstance(head, LtCHead) and head.target_graph is not None
        knowledge = head.knowledge()
        logits = torch.cat([head(part.float(), knowledge) for part in target.values.split(ANSWERED_TOGETHER)])
        return {"agreement": head.target_graph.close(target, logits, *head.graph.source_means(), beat)}

    def remembered(self) -> tuple[Tensor, Tensor] | None:
        graph = self.head.target_graph if isinstance(self.head, LtCHead) else None
        return None if graph is None else (graph.memory.digests, graph.memory.features)

    def predictor(self, domain: int = -1) -> Predictor:
        if not isinstance(head := self.head, LtCHead):
            return super().predictor()
        knowledge, graph, listen = head.knowledge(), head.target_graph, None
        if graph is not None and len(graph.memory.digests) and domain % self.domains == self.domains - 1:
            listen = graph.listener(head.graph.source_means()[0])

        def predict(features: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            answer = head.answer(features, knowledge)
            logits = listen(features, graph.softened(answer.logits)) if graph and listen else answer.logits
            return logits, {"neighbour_weight": neighbour_weight(answer.edges)}

        return predict

    def ramp(self, progress: Tensor) -> Tensor:
        wait = self.settings.follow_shares * WAIT_FOR_SHARES / self.classes
        return super().ramp((progress - wait).clamp(min=0))

    def source_shares(self) -> Tensor | None:
        return self.labeller.source_shares()

    def adjacency(self) -> Tensor:
        assert isinstance(self.head, LtCHead)
        return self.head.graph.adjacency()

    def shared_state(self) -> tuple[list[Tensor], list[float]]:
        if not isinstance(self.head, LtCHead):
            return super().shared_state()
        # Edges come from a matrix product, whose last bits differ between GPU models.
        graph = self.head.graph
        return [graph.prototypes, graph.seen, graph.sigma, self.labeller.running], graph.edge_weights.sum(1).tolist()

    def _read(self, head: LtCHead, batch: Batch, knowledge: Knowledge | None = None) -> Reading:
        features, layout = batch.inputs, batch.layout
        labels, weak, images = batch.labels[layout.sources], layout.target(), layout.images
        answer = head.answer(features, knowledge)
        with torch.no_grad():
            votes = answer.log_weights[weak].unflatten(1, (self.domains, self.classes)).logsumexp(1).softmax(1)
            pseudo = self._label(answer.logits[weak].softmax(1).lerp(votes, self.settings.vote), batch)
        known = torch.cat([labels, torch.where(pseudo.accepted, pseudo.labels, -1)])
        domains = layout.domain_of_row(labels.device)[images]
        statistics = head.statistics(features[images], domains, known, answer.distances[images])
        return Reading(answer, pseudo, statistics)

    def _label(self, probabilities: Tensor, batch: Batch) -> PseudoLabels:
        pseudo: PseudoLabels = self.labeller(probabilities, batch.labels[batch.layout.sources])
        if not batch.layout.given_labels:
            return pseudo
        given = batch.labels[batch.layout.target()]
        return pseudo._replace(labels=given.where(given >= 0, pseudo.labels), accepted=pseudo.accepted | (given >= 0))

    def _edge_loss(self, head: LtCHead, answer: Answer, batch: Batch, pseudo: PseudoLabels, ramp: Tensor) -> Tensor:
        sources, seen = batch.layout.sources, head.graph.seen.view(self.domains, self.classes)
        loss = edge_loss(answer.log_weights[sources], batch.labels[sources], seen).mean()
        if self.settings.self_training_weight:
            strong = batch.layout.target("strong")
            loss = loss + ramp * (edge_loss(answer.log_weights[strong], pseudo.labels, seen) * pseudo.accepted).mean()
        return loss

    @torch.no_grad()
    def _observe(self, answer: Answer, batch: Batch) -> dict[str, Tensor]:
        sources = batch.layout.sources
        weights = answer.edges.dense(self.domains * self.classes)[sources]
        by_class = F.normalize(weights.unflatten(1, (self.domains, self.classes)).sum(1), p=1, dim=1, eps=1e-30)
        return {
            "neighbour_weight": neighbour_weight(answer.edges)[batch.layout.images].mean(),
            "own_class_share": by_class.gather(1, batch.labels[sources, None]).mean(),
        }
