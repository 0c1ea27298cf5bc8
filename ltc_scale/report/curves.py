"""Throughput, losses and accuracy over a run: a small plot for each measure, with a line for each run."""

from collections import defaultdict

import numpy as np
from matplotlib.ticker import MaxNLocator

from ltc_scale.report.drawing import new_figure, svg
from ltc_scale.report.summary import Run
from ltc_scale.runs.history import Record

MAX_POINTS = 200
FEW_POINTS = 20

Series = list[tuple[int, float]]
Chart = tuple[str, bytes]


def curves(runs: list[Run], colours: dict[str, str]) -> dict[str, list[Chart]]:
    """Titles and their pictures, in groups."""
    groups: dict[str, dict[str, dict[str, Series]]] = {"Accuracy": {}, "Losses": {}, "Speed and adaptation": {}}
    for run in runs:
        for record in run.history:
            for charts, measures in zip(groups.values(), _measures(record, run.target), strict=True):
                for title, value in measures.items():
                    if value is not None:
                        charts.setdefault(title, defaultdict(list))[colours[run.name]].append((record.step, value))
    last_step = max((record.step for run in runs for record in run.history[-1:]), default=0)
    return {
        group: [(title, _chart(lines, last_step)) for title, lines in charts.items()]
        for group, charts in groups.items()
        if charts
    }


def _measures(record: Record, target: str) -> tuple[dict[str, float | None], ...]:
    accuracy = dict(record.accuracy or {})
    return (
        {
            f"Target {target}, %": accuracy.pop(target, None),
            "Label-free target score": record.target_score,
            **{f"Source {source}, held out, %": value for source, value in accuracy.items()},
        },
        {"Total": record.loss, **{_title(name): loss for name, loss in record.losses.items()}},
        {
            "Images a second": record.images_per_second,
            "Share of pseudo-labels accepted": record.pseudo_label_rate,
            "Neighbour weight": record.neighbour_weight,
            "Classes in use on the target": record.predicted_classes,
            **{_title(name): value for name, value in (record.observations or {}).items()},
        },
    )


def _title(name: str) -> str:
    return name.replace("_", " ").capitalize()


def _chart(lines: dict[str, Series], last_step: int) -> bytes:
    with new_figure(3, 1.9) as figure:
        axes = figure.add_subplot()
        for colour, series in lines.items():
            stretches = np.array_split(np.array(series), min(len(series), MAX_POINTS))
            steps, values = np.transpose([stretch.mean(0) for stretch in stretches])
            axes.plot(steps, values, color=colour, linewidth=1.4, marker="o" if len(steps) < FEW_POINTS else "", ms=3)
        axes.set(xlabel="step", xlim=(0, 1.03 * max(last_step, 1)))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
        axes.grid(axis="y", color="#e6e8eb")
        return svg(figure)
