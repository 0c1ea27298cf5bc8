"""What a sweep ends with: the paper's kind of table, with mean ± deviation over seeds, and figure 3's curves."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tabulate import tabulate

from ltc_scale.config.loading import flat_values
from ltc_scale.method.settings import method_class
from ltc_scale.runs.cards import Result
from ltc_scale.runs.folder import RunFolder
from ltc_scale.sweep.latex import latex_table
from ltc_scale.sweep.plan import Run
from ltc_scale.text import Cell, csv_line

AVERAGE = None
"""The last column's key, which no target can have."""
PANELS_ACROSS = 3


class Entry(NamedTuple):
    values: list[float]
    """One for each seed that has a result."""
    seeds: int

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    def text(self, digits: int) -> str:
        numbers = " ± ".join(f"{number:.{digits}f}" for number in (self.mean, self.deviation) if number is not None)
        return numbers + (f" ({len(self.values)} of {self.seeds})" if 0 < len(self.values) < self.seeds else "") or "–"


Table = dict[str, dict[str | None, Entry]]
Curve = dict[float, Entry]


def table_of(runs: list[Run], measure: Callable[[Result], float | None]) -> Table:
    """A seed counts in the average only if it has a result on every target: else the easy ones would flatter it."""
    targets, seeds = dict.fromkeys(run.target for run in runs), dict.fromkeys(run.seed for run in runs)
    measured: dict[str, dict[tuple[str, int], float]] = defaultdict(dict)
    for run, name in zip(runs, line_names(runs), strict=True):
        line, result = measured[name], run.result()
        if result and (value := measure(result)) is not None:
            line[run.target, run.seed] = value
    table: Table = {}
    for name, line in measured.items():
        table[name] = {
            target: Entry([line[target, seed] for seed in seeds if (target, seed) in line], len(seeds))
            for target in targets
        }
        if len(targets) > 1:
            whole = [seed for seed in seeds if all((target, seed) in line for target in targets)]
            means = [statistics.fmean(line[target, seed] for target in targets) for seed in whole]
            table[name][AVERAGE] = Entry(means, len(seeds))
    return table


def line_names(runs: list[Run]) -> list[str]:
    """For each run. A line is marked if any of its runs has used the target's labels, or is going to."""
    marked = {
        run.setting.title
        for run in runs
        if method_class(run.config.method.name).uses_target_labels
        or ((result := run.result()) and result.uses_target_labels)
    }
    return [run.setting.title + " (uses target labels)" * (run.setting.title in marked) for run in runs]


def table_files(title: str, overrides: list[str], runs: list[Run]) -> dict[str, bytes]:
    """By name. `overrides` are the command line's, which the rows' names do not show."""
    accuracy = table_of(runs, lambda result: result.target_accuracy)
    seeds = ", ".join(map(str, dict.fromkeys(run.seed for run in runs)))
    caption = f"Target accuracy at the last step, in percent: mean ± deviation over seeds {seeds}."
    if images := {run.target: result.target_images for run in runs if (result := run.result())}:
        caption += f" Images scored: {', '.join(f'{target} {count:,}' for target, count in images.items())}."
    if overrides:
        caption += f" Unless a row sets its own: {' '.join(overrides)}."
    markdown = (
        f"# {_escaped(title)}\n\n{_escaped(caption)}\n\n{_markdown(accuracy, 2)}\n\n"
        "The label-free target score, from 0 to 1. A low one is a sign of failure; it does not rank settings.\n\n"
        f"{_markdown(table_of(runs, lambda result: result.target_score), 3)}\n"
    )
    files = {
        "table.md": markdown.encode(errors="backslashreplace"),
        "table.tex": latex_table(f"{title}. {caption}", _cells(accuracy, 2)).encode(errors="backslashreplace"),
        "table.csv": b"".join(map(csv_line, _table_rows(accuracy))),
        "runs.csv": b"".join(map(csv_line, _run_rows(runs))),
    }
    return files | ({"curves.svg": _drawn(curves)} if (curves := _curves(runs, accuracy)) else {})


def _cells(table: Table, digits: int) -> list[list[str]]:
    headings = ["Setting", *("Avg" if target is AVERAGE else f"→ {target}" for target in next(iter(table.values())))]
    return [headings, *([name, *(entry.text(digits) for entry in line.values())] for name, line in table.items())]


def _markdown(table: Table, digits: int) -> str:
    rows = [list(map(_escaped, row)) for row in _cells(table, digits)]
    return tabulate(rows, "firstrow", "github", disable_numparse=True)


def _escaped(text: str) -> str:
    """An underscore inside a word is no markup, and setting names are full of them."""
    return re.sub(r"[\\`*|<>\[\]$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _table_rows(table: Table) -> Iterator[list[Cell]]:
    columns = [target or "Avg" for target in next(iter(table.values()))]
    yield ["setting", *(f"{column} {part}" for column in columns for part in ("mean", "deviation", "seeds"))]
    for name, line in table.items():
        numbers = (number for entry in line.values() for number in (entry.mean, entry.deviation, len(entry.values)))
        yield [name, *(number and round(number, 4) for number in numbers)]


def _run_rows(runs: list[Run]) -> Iterator[list[Cell]]:
    measures = ["target_accuracy", "target_score", "neighbour_weight", "steps", "device"]
    figures = list(map(_last_figures, runs))
    names = dict.fromkeys(name for each in figures for name in each)
    yield ["setting", "target", "seed", *measures, *names, "folder"]
    for run, line, last in zip(runs, line_names(runs), figures, strict=True):
        result = run.result()
        numbers = [*(getattr(result, key, None) for key in measures), *map(last.get, names)]
        yield [line, run.target, run.seed, *numbers, str(run.folder)]


def _last_figures(run: Run) -> dict[str, float]:
    """The method's losses and observations as a finished run ended."""
    history = RunFolder(run.folder).history() if run.result() else []
    return {name: value for record in history[-2:] for name, value in record.method_figures().items()}


def _curves(runs: list[Run], accuracy: Table) -> dict[tuple[str, str], Curve]:
    """With several targets, a curve is of their average."""
    curves: dict[tuple[str, str], Curve] = defaultdict(dict)
    for run, name in zip(runs, line_names(runs), strict=True):
        if len(run.setting.varied) == 1:
            (key,) = run.setting.varied
            line = accuracy[name]
            entry = line.get(AVERAGE, line[run.target])
            # Read back from the configuration, as a value from the command line is text.
            if type(value := flat_values(run.config)[key]) in (int, float) and entry.values:
                curves[run.setting.row.name, key][value] = entry
    return curves


def _drawn(curves: dict[tuple[str, str], Curve]) -> bytes:
    from ltc_scale.report.drawing import new_figure, svg

    across, down = min(len(curves), PANELS_ACROSS), -(-len(curves) // PANELS_ACROSS)
    with new_figure(4.5 * across, 3.2 * down) as figure:
        for number, ((name, key), curve) in enumerate(curves.items(), 1):
            axes, values = figure.add_subplot(down, across, number), sorted(curve)
            means, deviations = zip(*((curve[v].mean, curve[v].deviation or 0) for v in values), strict=True)
            # Evenly spaced, as such values span decades and often include 0.
            axes.errorbar(range(len(values)), means, deviations, marker="o", capsize=3)
            axes.set_xticks(range(len(values)), [f"{value:g}" for value in values])
            axes.set(title=name, xlabel=key, ylabel="target accuracy, %")
        return svg(figure)
