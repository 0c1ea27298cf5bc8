"""A t-SNE of features by domain (figure 4b)."""

import numpy as np
from sklearn.manifold import TSNE
from threadpoolctl import threadpool_limits

from ltc_scale.reporting.drawing import new_figure, shortened, svg

POINTS = 900
FEWEST_POINTS = 5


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
