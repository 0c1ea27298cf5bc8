"""The LtC head: a classifier that keeps a knowledge graph and consults it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ltc_scale.method.collective import sum_over_ranks, world_size
from ltc_scale.method.interface import Updates, write
from ltc_scale.method.ltc.closing import ClosingGraph
from ltc_scale.method.ltc.edges import Edges, log_kernel, query_edges, squared_distances
from ltc_scale.method.ltc.gcn import GCN, Messages
from ltc_scale.method.ltc.graph import KnowledgeGraph, centre_of, class_sums
from ltc_scale.method.ltc.losses import global_relation_loss, local_relation_loss, prototype_loss
from ltc_scale.method.ltc.settings import MethodSettings


class Knowledge(NamedTuple):
    """All that a query needs from the graph. It depends on prototypes and weights alone."""

    centre: Tensor
    points: Tensor
    seen: Tensor
    sigma: Tensor
    messages: Messages


class Answer(NamedTuple):
    logits: Tensor
    """[B, K]"""
    distances: Tensor
    """[B, N], squared, to every prototype."""
    log_weights: Tensor
    """[B, N], the log kernel to every prototype."""
    edges: Edges
    """The edges that were kept."""


class BatchStatistics(NamedTuple):
    """What the graph learns from. Each is a sum over images, so ranks and batches simply add."""

    sums: Tensor
    counts: Tensor
    squares: Tensor
    spread: Tensor


class LtCHead(nn.Module):
    """Maps features [B, d] to logits [B, K]. In training, call `learn` once a step, after the forward pass."""

    def __init__(self, features: int, classes: int, domains: int, settings: MethodSettings | None = None) -> None:
        super().__init__()
        self.settings = settings = settings or MethodSettings()
        self.gcn = GCN(features, classes, settings)
        self.graph = KnowledgeGraph(features, classes, domains, settings)
        self.target_graph: ClosingGraph | None = None
        """The trainer adds it, and fills it when the weights are final."""

    def forward(self, features: Tensor, knowledge: Knowledge | None = None) -> Tensor:
        return self.answer(features, knowledge).logits

    def knowledge(self) -> Knowledge:
        """Compute this once and pass it on, when many batches meet the same graph and weights."""
        prototypes, seen, sigma, edges = self.graph.state()
        centre = centre_of(prototypes, seen)
        with _full_precision(prototypes):
            messages = self.gcn.messages(prototypes, edges)
        return Knowledge(centre, self.graph.points(prototypes, centre), seen, sigma, messages)

    def answer(self, features: Tensor, knowledge: Knowledge | None = None) -> Answer:
        """Equations 7 to 10."""
        centre, points, seen, sigma, messages = knowledge or self.knowledge()
        with _full_precision(features):
            features = features.to(points.dtype)
            distances = squared_distances(self.graph.points(features, centre), points)
            log_weights = log_kernel(distances, sigma, seen)
            edges = query_edges(log_weights, self.graph.neighbours)
            return Answer(self.gcn.query_logits(features, edges, messages), distances, log_weights, edges)

    def learn(self, features: Tensor, domains: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Update the graph from the batches of all ranks, and return its weighted losses.

        `domains` [B] counts from 0, with the target last. `labels` [B] holds pseudo-labels for the target, and -1
        for an image that has none.
        """
        graph = self.graph
        with torch.no_grad(), _full_precision(features):
            centre = centre_of(graph.prototypes, graph.seen)
            distances = squared_distances(graph.points(features, centre), graph.points(graph.prototypes, centre))
        statistics = self.statistics(features, domains, labels, distances)
        losses, updates = self.absorb(BatchStatistics(*sum_over_ranks(*statistics)), len(features) * world_size())
        write(updates)
        return losses

    def statistics(self, features: Tensor, domains: Tensor, labels: Tensor, distances: Tensor) -> BatchStatistics:
        """This rank's share of equations 1 and 2, and of what equation 13 and the bandwidth need."""
        graph, features = self.graph, features.to(distances.dtype)
        counted, labels = (labels >= 0).to(features.dtype), labels.clamp(min=0)
        sums, counts = class_sums(features, domains * graph.classes + labels, counted, graph.nodes)
        own_class = labels[:, None] + graph.classes * torch.arange(graph.domains, device=labels.device)
        measured = graph.seen[own_class] * (counted * (domains < graph.domains - 1))[:, None]
        spread = torch.stack([(distances.detach().gather(1, own_class) * measured).sum(), measured.sum()])
        return BatchStatistics(sums, counts, (features.square().sum(1) * counted).sum(), spread)

    def absorb(self, statistics: BatchStatistics, batch: int) -> tuple[dict[str, Tensor], Updates]:
        """Equations 3 to 6 from the statistics of all ranks, then the weighted terms of equations 11 and 15."""
        settings, graph = self.settings, self.graph
        sums, counts, squares, spread = statistics
        relative, losses = settings.relation_scale == "relative", {}
        with _full_precision(sums):
            state = prototypes, seen, _, edges = graph.advanced(sums, counts.detach(), spread)
            if settings.global_weight:
                loss = global_relation_loss(edges.weights, seen.view(graph.domains, graph.classes), edges.ends)
                losses["global"] = settings.global_weight * (loss / graph.classes if relative else loss)
            if settings.local_weight:
                loss = local_relation_loss(prototypes, sums, counts.detach(), squares, batch)
                losses["local"] = settings.local_weight * (loss * batch / (squares + 1e-12) if relative else loss)
            if settings.prototype_weight:
                loss = prototype_loss(self.gcn.prototype_logits(prototypes, edges), seen)
                losses["prototype"] = settings.prototype_weight * loss
        return losses, graph.updates(state)


def neighbour_weight(edges: Edges) -> Tensor:
    """For each query [B], the share of its normalised adjacency row that lies on prototypes and not on itself."""
    total = edges.weights.sum(1)
    return total / (1 + total)


def _full_precision(like: Tensor) -> torch.autocast:
    """Distances are small differences of large sums, which bfloat16 would erase."""
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)
