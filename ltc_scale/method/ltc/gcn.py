"""Equation 10: a two-layer GCN on the extended graph, whose matrix is never built.

Queries listen to prototypes and never send. So an image's answer does not depend on the others in its batch, and
what the prototypes send can be computed once for any number of queries.
"""

from typing import NamedTuple

from torch import Tensor

from ltc_scale.method.interface import TwoLayers
from ltc_scale.method.ltc.edges import Edges
from ltc_scale.method.ltc.settings import MethodSettings
from ltc_scale.method.products import linear


class Messages(NamedTuple):
    """What each prototype sends in the first layer, [N, h], and in the second, [N, K]."""

    first: Tensor
    second: Tensor


class GCN(TwoLayers):
    """Called by itself, it classifies nodes that have no edge but their own."""

    def __init__(self, features: int, classes: int, settings: MethodSettings) -> None:
        super().__init__(features, classes, settings)
        self.normalise = settings.normalise

    def messages(self, prototypes: Tensor, edges: Edges) -> Messages:
        first = linear(prototypes, self.first.weight)
        hidden = self.activation(self._among_prototypes(edges).propagate(first) + self.first.bias)
        return Messages(first, linear(hidden, self.second.weight))

    def prototype_logits(self, prototypes: Tensor, edges: Edges) -> Tensor:
        """[N, K]"""
        return self._among_prototypes(edges).propagate(self.messages(prototypes, edges).second) + self.second.bias

    def query_logits(self, queries: Tensor, edges: Edges, messages: Messages) -> Tensor:
        """[B, K]. A query's row of equation 9 is its edges to the prototypes and a 1 for itself.

        The row is not normalised: that would make the images farthest from all prototypes the most confident.
        """
        hidden = self.activation(self.first(queries) + edges.propagate(messages.first))
        return self.second(hidden) + edges.propagate(messages.second)

    def _among_prototypes(self, edges: Edges) -> Edges:
        # A prototype's edge to itself weighs 1, so the floor touches only those not yet seen.
        degrees = edges.weights.sum(1).clamp(min=0.5)
        return Edges(edges.weights / degrees[:, None], edges.ends) if self.normalise else edges
