"""The paper's kind of table: a line for each setting, a column for each target, mean ± deviation over seeds."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ltc_scale.csv_lines import Cell, csv_line
from ltc_scale.reporting.result import Result
from ltc_scale.storage import write_whole
from ltc_scale.sweep.plan import Run

AVERAGE = None
"""The last column's key, which no target can have."""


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


def tabulate(runs: list[Run], measure: Callable[[Result], float | None]) -> Table:
    """A seed counts in the average only if it has a result on every target: else the easy ones would flatter it."""
    targets, seeds = dict.fromkeys(run.target for run in runs), dict.fromkeys(run.seed for run in runs)
    measured: dict[str, dict[tuple[str, int], float]] = defaultdict(dict)
    for run in runs:
        line, result = measured[line_name(run)], run.result()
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


def line_name(run: Run) -> str:
    return run.setting.name + (" (uses target labels)" if run.config.method.name == "oracle" else "")


def write_tables(title: str, runs: list[Run], accuracy: Table, out: Path) -> str:
    """Writes table.md, table.csv and runs.csv, and returns the first."""
    seeds = ", ".join(map(str, dict.fromkeys(run.seed for run in runs)))
    markdown = (
        f"# {_escaped(title)}\n\nTarget accuracy at the last step, in percent: mean ± deviation over seeds {seeds}.\n\n"
        f"{_markdown(accuracy, 2)}\n\nThe label-free target score, from 0 to 1. Choose settings by this one.\n\n"
        f"{_markdown(tabulate(runs, lambda result: result.target_score), 3)}\n"
    )
    write_whole(out / "table.md", markdown.encode())
    write_whole(out / "table.csv", b"".join(map(csv_line, _table_rows(accuracy))))
    write_whole(out / "runs.csv", b"".join(map(csv_line, _run_rows(runs))))
    return markdown


def _markdown(table: Table, digits: int) -> str:
    columns = next(iter(table.values()))
    rows = [["Setting", *("Avg" if target is AVERAGE else f"→ {_escaped(str(target))}" for target in columns)]]
    rows += [[_escaped(name), *(entry.text(digits) for entry in line.values())] for name, line in table.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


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
    yield ["setting", "target", "seed", *measures, "folder"]
    for run in runs:
        result = run.result()
        yield [line_name(run), run.target, run.seed, *(getattr(result, key, None) for key in measures), str(run.folder)]
