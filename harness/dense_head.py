"""The head as the paper writes it: dense matrices, and a GCN over the whole extended graph. Its results are ours."""

from typing import Any

import torch
from torch import Tensor

from ltc_scale.method.ltc.edges import Edges, log_kernel, squared_distances
from ltc_scale.method.ltc.graph import GraphState, KnowledgeGraph, centre_of
from ltc_scale.method.ltc.head import Answer, Knowledge, LtCHead
from ltc_scale.method.ltc.settings import MethodSettings


class DenseGraph(KnowledgeGraph):
    def __init__(self, features: int, classes: int, domains: int, settings: MethodSettings, kept: int | None) -> None:
        super().__init__(features, classes, domains, settings.model_copy(update={"neighbours": "all"}))
        self.kept = kept

    def advanced(self, *statistics: Any, **options: Any) -> GraphState:
        state = super().advanced(*statistics, **options)
        adjacency = _nearest(state.edges.weights, self.kept and self.kept + 1)
        return state._replace(edges=Edges(adjacency, None))


class DenseHead(LtCHead):
    def __init__(self, head: LtCHead) -> None:
        """It takes over the weights of `head`, and starts with an empty graph."""
        torch.nn.Module.__init__(self)
        self.settings, self.gcn, graph = head.settings, head.gcn, head.graph
        self.kept = graph.neighbours
        self.graph = DenseGraph(graph.prototypes.shape[1], graph.classes, graph.domains, head.settings, self.kept)

    def answer(self, features: Tensor, knowledge: Knowledge | None = None) -> Answer:
        prototypes, seen, sigma, edges = self.graph.state()
        centre, nodes, batch = centre_of(prototypes, seen), len(prototypes), len(features)
        distances = squared_distances(self.graph.points(features, centre), self.graph.points(prototypes, centre))
        log_weights = log_kernel(distances, sigma, seen)
        similarity = _nearest(log_weights.exp(), self.kept)
        among_prototypes = torch.cat([edges.weights, features.new_zeros(nodes, batch)], dim=1)
        if self.gcn.normalise:
            among_prototypes = among_prototypes / among_prototypes.sum(1, keepdim=True).clamp(min=0.5)
        from_queries = torch.cat([similarity, torch.eye(batch, device=features.device)], dim=1)
        extended = torch.cat([among_prototypes, from_queries])
        first, second = self.gcn.first, self.gcn.second
        hidden = self.gcn.activation(extended @ (torch.cat([prototypes, features]) @ first.weight.T) + first.bias)
        logits = extended @ (hidden @ second.weight.T) + second.bias
        return Answer(logits[nodes:], distances, log_weights, Edges(similarity, None))


def _nearest(weights: Tensor, count: int | None) -> Tensor:
    """Each row's largest weights, and zeros elsewhere."""
    if count is None:
        return weights
    return weights * torch.zeros_like(weights).scatter_(1, weights.detach().topk(count, dim=1).indices, 1)
