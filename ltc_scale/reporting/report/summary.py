"""The tables at the top of the page, with a column for each run."""

import json
import statistics
from collections.abc import Callable

from ltc_scale.reporting.report.runs import Run
from ltc_scale.reporting.result import Result

Table = dict[str, list[str]]

MEASURES: dict[str, tuple[Callable[[Result], object], str]] = {
    "Target accuracy": (lambda result: result.target_accuracy, "{:.2f}%"),
    "Label-free target score": (lambda result: result.target_score, "{:.3f}"),
    "Mean source accuracy, held out": (lambda result: _mean(list(result.source_accuracy.values())), "{:.2f}%"),
    "Neighbour weight": (lambda result: result.neighbour_weight, "{:.2f}"),
    "Images a second": (lambda result: result.images_per_second, "{:,.0f}"),
    "Ranks": (lambda result: f"{result.ranks} × {result.device}", "{}"),
}


def results(runs: list[Run]) -> Table:
    table = {
        "Task": [f"{', '.join(run.settings.get('data.sources') or [])} → {run.target}" for run in runs],
        "Method": list(map(_method, runs)),
        "Steps": list(map(_steps, runs)),
    }
    for title, (measure, form) in MEASURES.items():
        values = [measure(run.result) if run.result else None for run in runs]
        table[title] = ["–" if value is None else form.format(value) for value in values]
    return table


def settings(runs: list[Run]) -> Table:
    """Paths are left out: a page gets passed on."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if not key.startswith("monitoring."))
    return {
        key: [json.dumps(run.settings.get(key), ensure_ascii=False).strip('"') for run in runs]
        for key in keys
        if key not in ("data.shards", "data.stage", "run.dir")
    }


def differences(table: Table) -> Table:
    return {key: values for key, values in table.items() if len(set(values)) > 1}


def _method(run: Run) -> str:
    name = run.settings["method.name"]
    if name == "ltc" and not run.settings["method.graph"]:
        name += " without the graph"
    return f"{name}{' (uses target labels)' * (name == 'oracle')}, {run.settings['model.backbone']}"


def _steps(run: Run) -> str:
    if run.result:
        return f"{run.result.steps:,}"
    return f"{run.history[-1].step if run.history else 0:,}, not finished"


def _mean(values: list[float]) -> float | None:
    return statistics.fmean(values) if values else None
