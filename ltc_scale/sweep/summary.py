"""What a sweep ends with: its tables and curves."""

from pathlib import Path

from ltc_scale.sweep.curves import write_curves
from ltc_scale.sweep.plan import Run
from ltc_scale.sweep.table import tabulate, write_tables


def summarise(title: str, runs: list[Run], out: Path) -> None:
    accuracy = tabulate(runs, lambda result: result.target_accuracy)
    print(f"\n{write_tables(title, runs, accuracy, out)}")
    finished = sum(run.result() is not None for run in runs)
    print(f"{finished} of {len(runs)} runs are finished. The table is in {out / 'table.md'} and table.csv.")
    if curves := write_curves(runs, accuracy, out):
        print(f"The curves are in {curves}.")
