"""The runs of a page, finished or not, and the tables at its top with a column for each."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean

from ltc_scale.config.loading import flat_values
from ltc_scale.config.schema import Config
from ltc_scale.method.settings import method_class
from ltc_scale.runs.cards import Result, RunCard
from ltc_scale.runs.folder import RunFolder, find_run
from ltc_scale.runs.history import Record
from ltc_scale.text import printable

Table = dict[str, list[str]]


def _mean_source_accuracy(result: Result) -> str | None:
    images = f" of {sum(result.source_images.values()):,} images" if result.source_images else ""
    return f"{fmean(result.source_accuracy.values()):.2f}%{images}" if result.source_accuracy else None


MEASURES: dict[str, tuple[Callable[[Result], object], str]] = {
    "Target accuracy": (
        lambda result: None if result.target_accuracy is None else result,
        "{0.target_accuracy:.2f}% of {0.target_images:,} images",
    ),
    "Label-free target score": (lambda result: result.target_score, "{:.3f}"),
    "Mean source accuracy, held out": (
        _mean_source_accuracy,
        "{}",
    ),
    "Neighbour weight": (lambda result: result.neighbour_weight, "{:.2f}"),
    "Images a second": (lambda result: result.images_per_second, "{:,.0f}"),
    "Ranks": (lambda result: f"{result.ranks} × {result.device}", "{}"),
}


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    data_checksum: str
    config: Config
    history: list[Record]
    result: Result | None

    @property
    def target(self) -> str:
        return str(self.config.data.target)


def read_runs(paths: list[Path]) -> list[Run]:
    """Each is named by the part of its path that the others lack."""
    folders = list(dict.fromkeys(find_run(path.resolve()).path for path in paths))
    root = os.path.commonpath([folder.parent for folder in folders])
    return [_read(str(folder.relative_to(root)), RunFolder(folder)) for folder in folders]


def _read(name: str, folder: RunFolder) -> Run:
    card = RunCard.load(folder.path)
    return Run(printable(name), folder.path, card.data_checksum, card.config, folder.history(), folder.result())


def results(runs: list[Run]) -> Table:
    table = {
        "Task": [f"{', '.join(run.config.data.sources or [])} → {run.target}" for run in runs],
        "Method": list(map(_method, runs)),
        "Steps": list(map(_steps, runs)),
    }
    for title, (measure, form) in MEASURES.items():
        values = [measure(run.result) if run.result else None for run in runs]
        table[title] = ["–" if value is None else form.format(value) for value in values]
    return table


def settings(runs: list[Run]) -> Table:
    """Paths are left out: a page gets passed on."""
    values = [flat_values(run.config) for run in runs]
    for each, key in product(values, ("data.target_labels", "model.pretrained", "model.start_from")):
        each[key] = Path(each[key]).name if isinstance(each[key], str) else each[key]
    keys = dict.fromkeys(key for each in values for key in each if not key.startswith("monitoring."))
    return {
        key: [json.dumps(each.get(key, "–"), ensure_ascii=False).strip('"') for each in values]
        for key in keys
        if key not in ("data.shards", "data.stage", "data.features", "run.dir")
    }


def differences(table: Table) -> Table:
    return {key: values for key, values in table.items() if len(set(values)) > 1}


def _method(run: Run) -> str:
    leaks = run.result.uses_target_labels if run.result else method_class(run.config.method.name).uses_target_labels
    backbone = run.config.model.backbone if run.config.train.finetune else f"{run.config.model.backbone}, frozen"
    if run.result and run.config.train.finetune and not run.result.finetuned:
        backbone = f"the frozen stage's model; fine-tuning {backbone}, which the curves show, was dropped"
    return f"{run.config.method.variant}{' (uses target labels)' * leaks}, {backbone}"


def _steps(run: Run) -> str:
    if run.result:
        return f"{run.result.steps:,}"
    return f"{run.history[-1].step if run.history else 0:,}, not finished"
