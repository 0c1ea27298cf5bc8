"""The knowledge graph as it stands between steps: prototypes (equations 1 to 5), their edges, and the bandwidth."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ltc_scale.method.interface import Updates, write
from ltc_scale.method.ltc.edges import Edges, prototype_edges, unit_points
from ltc_scale.method.ltc.settings import MethodSettings

SIGMA_DECAY = 0.9
SHARPNESS = 1.5


class GraphState(NamedTuple):
    prototypes: Tensor
    """[N, d]"""
    seen: Tensor
    """[N], whether a prototype has had an image yet."""
    sigma: Tensor
    edges: Edges


class KnowledgeGraph(nn.Module):
    prototypes: Tensor
    seen: Tensor
    sigma: Tensor
    edge_weights: Tensor
    edge_ends: Tensor | None

    def __init__(self, features: int, classes: int, domains: int, settings: MethodSettings) -> None:
        super().__init__()
        self.classes, self.domains, self.settings = classes, domains, settings
        self.nodes = nodes = domains * classes
        wanted = domains if settings.neighbours == "auto" else settings.neighbours
        self.neighbours = None if wanted == "all" else min(wanted, nodes - 1)
        width = nodes if self.neighbours is None else self.neighbours + 1
        self.register_buffer("prototypes", torch.zeros(nodes, features))
        self.register_buffer("seen", torch.zeros(nodes, dtype=torch.bool))
        self.register_buffer("sigma", torch.tensor(0.5 if settings.sigma == "auto" else settings.sigma))
        self.register_buffer("edge_weights", torch.zeros(nodes, width))
        self.register_buffer("edge_ends", None if self.neighbours is None else torch.arange(width).repeat(nodes, 1))

    def state(self) -> GraphState:
        """A copy, so that an update does not disturb a backward pass still to come."""
        ends = None if self.edge_ends is None else self.edge_ends.clone()
        edges = Edges(self.edge_weights.clone(), ends)
        return GraphState(self.prototypes.clone(), self.seen.clone(), self.sigma.clone(), edges)

    def adjacency(self) -> Tensor:
        """A of equation 6, [N, N]."""
        return Edges(self.edge_weights, self.edge_ends).dense(self.nodes)

    def source_means(self) -> tuple[Tensor, Tensor]:
        """Of the sources' prototypes at unit length: their centre [d], and each class's mean less that [K, d]."""
        units = F.normalize(self.prototypes, dim=1).view(self.domains, self.classes, -1)[:-1]
        counts = self.seen.view(self.domains, self.classes, 1)[:-1].sum(0)
        means = units.sum(0) / counts.clamp(min=1)
        centre = centre_of(means, counts > 0)
        return centre, (means - centre) * (counts > 0)

    def points(self, features: Tensor, centre: Tensor) -> Tensor:
        """Features [B, d] in the space where the kernel measures plain squared distance."""
        if self.settings.distance == "cosine":
            return unit_points(features, centre)
        return (features - centre) / math.sqrt(features.shape[1])

    def advanced(self, sums: Tensor, counts: Tensor, spread: Tensor, *, replace: bool = False) -> GraphState:
        """The state moved towards a batch's statistics, or replaced by them. It carries their gradient.

        `spread` is the sum, and the number, of squared distances from source images to their own class's prototypes.
        """
        prototypes = moving_average(self.prototypes, self.seen, sums, counts, 0 if replace else self.settings.beta)
        seen = self.seen | (counts > 0)
        sigma = self._bandwidth(spread.detach(), 0 if replace else SIGMA_DECAY)
        edges = prototype_edges(self.points(prototypes, centre_of(prototypes, seen)), seen, sigma, self.neighbours)
        return GraphState(prototypes, seen, sigma, edges)

    def updates(self, state: GraphState) -> Updates:
        buffers = (self.prototypes, self.seen, self.sigma, self.edge_weights, self.edge_ends)
        pairs = zip(buffers, (*state[:3], *state.edges), strict=True)
        return [(buffer, value.detach()) for buffer, value in pairs if buffer is not None and value is not None]

    def replace(self, sums: Tensor, counts: Tensor, spread: Tensor) -> None:
        write(self.updates(self.advanced(sums, counts, spread, replace=True)))

    def _bandwidth(self, spread: Tensor, decay: float) -> Tensor:
        """The σ at which a typical edge to an image's own class weighs (D + 1)^−SHARPNESS. Its D such edges then make
        up about a third of its row, whatever the features' scale and the number of classes."""
        if self.settings.sigma != "auto":
            return self.sigma.clone()
        total, count = spread
        wanted = (total / count.clamp(min=1) / (2 * SHARPNESS * math.log(self.domains + 1))).sqrt().clamp(min=1e-3)
        return torch.where(count > 0, wanted.lerp(self.sigma, decay), self.sigma)


def class_sums(features: Tensor, nodes: Tensor, counted: Tensor, node_count: int) -> tuple[Tensor, Tensor]:
    """The numerators [N, d] and denominators [N] of equations 1 and 2, from features [B, d] and their nodes [B].

    `counted` [B] is 1 for an image with a label or an accepted pseudo-label, and 0 for any other.
    """
    sums = features.new_zeros(node_count, features.shape[1]).index_add_(0, nodes, features * counted[:, None])
    return sums, features.new_zeros(node_count).index_add_(0, nodes, counted)


def moving_average(prototypes: Tensor, seen: Tensor, sums: Tensor, counts: Tensor, beta: float) -> Tensor:
    """Equations 3 and 4, [N, d]. A prototype starts at its first batch mean, and stays put when its class is absent."""
    rate = (counts > 0) * (1 - beta * seen.to(sums.dtype))
    return torch.addcmul(prototypes * (1 - rate)[:, None], sums, (rate / counts.clamp(min=1))[:, None])


def centre_of(prototypes: Tensor, seen: Tensor) -> Tensor:
    """The mean of the prototypes seen so far, [d]. The others are zero."""
    return prototypes.sum(0) / seen.sum().clamp(min=1)
