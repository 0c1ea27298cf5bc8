"""Equations 1 to 18 as the paper prints them: loops, dense matrices and float64. Slow, and easy to check by eye."""

from itertools import product

import torch
import torch.nn.functional as F


def updated_prototypes(old, features, domains, labels, beta):
    """Equations 1 to 4. Prototypes are a dict by (domain, class), which lacks those never seen."""
    new = dict(old)
    for node in set(zip(domains, labels, strict=True)):
        if node[1] >= 0:
            members = [f for f, *own in zip(features, domains, labels, strict=True) if tuple(own) == node]
            estimate = sum(members) / len(members)
            new[node] = beta * old[node] + (1 - beta) * estimate if node in old else estimate
    return new


def squared_distance(x, y, prototypes, distance):
    if distance == "mean_square":
        return ((x - y) ** 2).mean()
    centre = sum(prototypes.values()) / len(prototypes)
    return (((x - centre) / (x - centre).norm() - (y - centre) / (y - centre).norm()) ** 2).sum()


def kernel_rows(points, prototypes, nodes, sigma, distance, keep):
    """Equations 6 and 8: a row for each point, with its `keep` largest entries. A point that is None has no edges."""
    rows = []
    for point in points:
        row = [
            torch.exp(-squared_distance(point, prototypes[node], prototypes, distance) / (2 * sigma**2))
            if point is not None and node in prototypes
            else torch.zeros((), dtype=torch.float64)
            for node in nodes
        ]
        kept = sorted(range(len(row)), key=lambda column: -row[column].item())[:keep]
        rows.append(torch.stack([weight * (column in kept) for column, weight in enumerate(row)]))
    return torch.stack(rows)


def graph(prototypes, queries, nodes, sigma, settings):
    """Equations 5 to 9: the extended features and adjacency. Queries listen and do not send, so S's corner is 0."""
    keep = None if settings.neighbours == "all" else settings.neighbours
    own = [prototypes.get(node) for node in nodes]
    A = kernel_rows(own, prototypes, nodes, sigma, settings.distance, keep and keep + 1)
    S = kernel_rows(queries, prototypes, nodes, sigma, settings.distance, keep).T
    features = torch.stack([*(torch.zeros_like(queries[0]) if point is None else point for point in own), *queries])
    identity = torch.eye(len(queries), dtype=torch.float64)
    return features, torch.cat([torch.cat([A, torch.zeros_like(S)], 1), torch.cat([S.T, identity], 1)])


def gcn(layers, features, adjacency, normalised):
    """Equation 10, before the softmax. The first `normalised` rows, the prototypes', are divided by their sums."""
    rows = enumerate(adjacency)
    adjacency = torch.stack([row / row.sum() if row.sum() and number < normalised else row for number, row in rows])
    hidden = F.relu(adjacency @ features @ layers.first.weight.T + layers.first.bias)
    return adjacency @ hidden @ layers.second.weight.T + layers.second.bias


def global_loss(A, prototypes, D, K):
    """Equation 12, on the entries that exist in both blocks."""
    total = 0
    for i, j, m, n in product(range(D), repeat=4):
        squares = sum(
            (A[i * K + a, j * K + b] - A[m * K + a, n * K + b]) ** 2
            for a, b in product(range(K), repeat=2)
            if {(i, a), (j, b), (m, a), (n, b)} <= prototypes.keys()
        )
        total = total + (squares.sqrt() if squares > 1e-20 else 0)
    return total / D**4


def local_loss(prototypes, features, domains, labels):
    """Equation 13."""
    members = zip(features, domains, labels, strict=True)
    return sum(((f - prototypes[domain, label]) ** 2).sum() for f, domain, label in members if label >= 0) / len(labels)


def cross_entropy(logits, label):
    return -torch.log(logits.exp()[label] / logits.exp().sum())


def prototype_loss(logits, prototypes, nodes):
    """Equation 15."""
    terms = [cross_entropy(row, node[1]) for row, node in zip(logits, nodes, strict=False) if node in prototypes]
    return sum(terms) / len(terms)


def source_loss(logits, domains, labels, sources):
    """Equation 16."""
    total = 0
    for source in range(sources):
        members = zip(logits, domains, labels, strict=True)
        terms = [cross_entropy(row, label) for row, domain, label in members if domain == source]
        total = total + sum(terms) / len(terms)
    return total / sources


def entropy(logits):
    """Equation 17, for one image."""
    return -sum(p * torch.log(p) for p in logits.exp() / logits.exp().sum())
