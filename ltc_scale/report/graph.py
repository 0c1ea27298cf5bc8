"""Figure 4: the graph's adjacency by domain block, the sources that classes lean on, and a t-SNE of features."""

from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from matplotlib.colors import PowerNorm
from sklearn.manifold import TSNE
from threadpoolctl import threadpool_limits
from torch import Tensor

from ltc_scale.report.drawing import new_figure, shortened, svg

MAX_NODES = 10_000
"""The dense adjacency of so many takes 400 MB."""
MAX_CELLS = 300
FAINTEST_EDGE = 1e-6
POINTS = 900
FEWEST_POINTS = 5


class HeatMap(NamedTuple):
    picture: bytes
    classes_a_cell: int


class Leaning(NamedTuple):
    name: str
    source: str
    shares: dict[str, float]
    """Of the weight of the edges from the class's target prototype to the sources' prototypes."""
    weight: float
    own_class: float
    """The share of that weight that lies on the same class."""


def heat_map(adjacency: Tensor, domains: list[str]) -> HeatMap:
    """With more classes than pixels, a cell shows its strongest edge: a mean would wash the few edges out."""
    count, classes = len(domains), len(adjacency) // len(domains)
    group = min(classes, -(-len(adjacency) // MAX_CELLS))
    blocks = adjacency.view(count, classes, count, classes).transpose(1, 2)
    cells = F.max_pool2d(blocks, group, ceil_mode=True).transpose(1, 2).flatten(2).flatten(0, 1)
    with new_figure(5.6, 4.9) as figure:
        axes = figure.add_subplot()
        scale, extent = PowerNorm(0.5, 0, 1), (0, count, count, 0)
        image = axes.imshow(cells.cpu().numpy(), cmap="Blues", norm=scale, extent=extent, interpolation="none")
        figure.colorbar(image, shrink=0.7, label="edge weight")
        middles, names = np.arange(count) + 0.5, list(map(shortened, domains))
        axes.set_xticks(middles, names, rotation=30 if count > 4 else 0)
        axes.set_yticks(middles, names)
        axes.tick_params(length=0)
        for draw in (axes.hlines, axes.vlines):
            draw(range(count + 1), 0, count, color="#8a919c", linewidth=0.7, clip_on=False)
        return HeatMap(svg(figure), group)


def leanings(adjacency: Tensor, domains: list[str], classes: list[str]) -> list[Leaning]:
    """Of the classes with an edge to a source: by that source, and the most one-sided first."""
    sources = domains[:-1]
    edges = adjacency[-len(classes) :, : -len(classes)].unflatten(1, (len(sources), -1))
    by_source, own = edges.sum(2).tolist(), edges.diagonal(dim1=0, dim2=2).sum(0).tolist()
    found = []
    for name, weights, own_weight in zip(classes, by_source, own, strict=True):
        if (total := sum(weights)) > FAINTEST_EDGE:
            shares = {source: weight / total for source, weight in zip(sources, weights, strict=True)}
            found.append(Leaning(name, sources[weights.index(max(weights))], shares, total, own_weight / total))
    return sorted(found, key=lambda leaning: (sources.index(leaning.source), -leaning.shares[leaning.source]))


def embedding(features: dict[str, np.ndarray], colours: dict[str, str]) -> bytes | None:
    """`features` has the target last. None if too few of them differ."""
    points = np.concatenate(list(features.values()))
    if len(np.unique(points, axis=0)) < FEWEST_POINTS:
        return None
    with threadpool_limits(1):  # So few points gain nothing from threads, and on a busy machine lose much.
        places = TSNE(perplexity=min(30, (len(points) - 1) / 3), max_iter=500, random_state=0).fit_transform(points)
    parts = np.split(places.T, np.cumsum([len(part) for part in features.values()])[:-1], axis=1)
    with new_figure(5.6, 4.9) as figure:
        axes, size = figure.add_subplot(), 14 if len(points) > 200 else 40
        marks = [
            axes.scatter(x, y, s=size, color=colours[domain], marker=marker, alpha=0.75, linewidths=0)
            for domain, (x, y), marker in zip(features, parts, "o" * (len(parts) - 1) + "^", strict=True)
        ]
        *sources, target = map(shortened, features)
        figure.legend(marks, [*sources, f"{target} (target)"], loc="outside lower center", ncols=3, markerscale=1.6)
        axes.set_axis_off()
        return svg(figure)
