"""Figure 3: accuracy against a setting, for each row that varies one number."""

from collections import defaultdict
from pathlib import Path

from ltc_scale.config.loading import flat_values
from ltc_scale.storage import write_whole
from ltc_scale.sweep.plan import Run
from ltc_scale.sweep.table import AVERAGE, Entry, Table, line_name

Curve = dict[float, Entry]
PANELS_ACROSS = 3


def write_curves(runs: list[Run], accuracy: Table, out: Path) -> Path | None:
    """With several targets, a curve is of their average."""
    curves: dict[tuple[str, str], Curve] = defaultdict(dict)
    for run in runs:
        if len(run.setting.varied) == 1:
            (key,) = run.setting.varied
            line = accuracy[line_name(run)]
            entry = line.get(AVERAGE, line[run.target])
            # Read back from the configuration, as a value from the command line is text.
            if type(value := flat_values(run.config)[key]) in (int, float) and entry.values:
                curves[run.setting.row.name, key][value] = entry
    if not curves:
        return None
    write_whole(out / "curves.svg", _drawn(curves))
    return out / "curves.svg"


def _drawn(curves: dict[tuple[str, str], Curve]) -> bytes:
    from ltc_scale.reporting.drawing import new_figure, svg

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
