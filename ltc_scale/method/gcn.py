"""Equation 10: a two-layer GCN on the extended graph, whose matrix is never built.

Queries listen to prototypes and never send. So an image's answer does not depend on the others in its batch, and
what the prototypes send can be computed once for any number of queries.
"""

from typing import NamedTuple

from torch import Tensor, nn

from ltc_scale.method.edges import Edges
from ltc_scale.method.products import linear


class Messages(NamedTuple):
    """What each prototype sends in the first layer, [N, h], and in the second, [N, K]."""

    first: Tensor
    second: Tensor


class GCN(nn.Module):
    def __init__(self, features: int, hidden: int, classes: int, dropout: float, normalise: bool) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(features, hidden), nn.Linear(hidden, classes)
        self.activation = nn.Sequential(nn.ReLU(), nn.Dropout(dropout))
        self.normalise = normalise

    def forward(self, features: Tensor) -> Tensor:
        """Logits [B, K] of nodes with no edge but their own."""
        return self.second(self.activation(self.first(features)))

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
        return edges.divided_by(edges.weights.sum(1).clamp(min=0.5)) if self.normalise else edges
