"""Builds dashboards/ltc-scale.json against Grafana's schema: python monitoring/grafana/dashboard.py"""

import re
from pathlib import Path
from typing import NamedTuple

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import BigValueColorMode, BigValueGraphMode, BigValueTextMode
from grafana_foundation_sdk.models.dashboard import DashboardCursorSync, DataSourceRef, VariableRefresh

OUT = Path(__file__).parent / "dashboards" / "ltc-scale.json"
SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")


class Panel(NamedTuple):
    title: str
    unit: str
    query: str
    """Every metric in it is narrowed to the chosen runs."""
    legend: str = ""


# The headline figures look back over the time range, so that a job that has ended keeps its last ones.
STATE = Panel(
    "State",
    "none",
    'last_over_time(ltc_run_state{state!="training"}[$__range]) == 1 '
    'or on (run) label_replace(last_over_time(up{job="ltc-scale"}[$__range]) == 0, "state", "lost", "", "") '
    "or on (run) ltc_run_state == 1",
    "{{state}}",
)
HEADLINES = [
    Panel("Target accuracy", "percentunit", 'last_over_time(ltc_accuracy_ratio{role="target"}[$__range])'),
    Panel("Mean images a second", "short", "last_over_time(ltc_mean_images_per_second[$__range])"),
    Panel("Progress", "percentunit", "last_over_time(ltc_progress_ratio[$__range])"),
    Panel("Time left", "s", "ltc_time_left_seconds"),
]
ROWS = {
    "Throughput": [
        Panel("Images a second", "short", "ltc_images_per_second"),
        Panel("Step time by rank", "s", "ltc_rank_step_duration_seconds", "rank {{rank}}"),
        Panel("Share of a step waiting for data", "percentunit", "ltc_data_wait_seconds / ltc_step_duration_seconds"),
        Panel("Own work by rank (a straggler is highest)", "s", "ltc_rank_own_seconds", "rank {{rank}}"),
        Panel("GPU memory by rank", "bytes", "ltc_rank_gpu_memory_bytes", "rank {{rank}}"),
        Panel("Step", "none", "ltc_step"),
    ],
    "Accuracy": [
        Panel("Accuracy by domain", "percentunit", "ltc_accuracy_ratio", "{{domain}} ({{role}})"),
        Panel("Losses", "none", "ltc_loss", "{{term}}"),
        Panel("Label-free target score", "none", "ltc_target_score"),
        Panel("Pseudo-labels accepted", "percentunit", "ltc_pseudo_label_ratio"),
        Panel("Classes in use on the target", "percentunit", "ltc_predicted_classes / ltc_classes"),
        Panel("Neighbour weight", "none", "ltc_neighbour_weight"),
    ],
    "Health": [
        Panel("Checkpoint age", "s", "time() - ltc_checkpoint_timestamp_seconds"),
        Panel("Skipped steps", "none", "ltc_skipped_steps_total"),
        Panel("Gradient norm", "none", "ltc_gradient_norm"),
        Panel("Learning rate", "sci", "ltc_learning_rate"),
        Panel("Time without progress", "s", "ltc_quiet_seconds"),
        Panel("Job reachable", "bool_yes_no", 'up{job="ltc-scale"}'),
    ],
}


def dashboard_json() -> str:
    runs = (
        dashboard.QueryVariable("run")
        .id("run")  # Grafana keeps variables by id, and the SDK gives them all the same.
        .datasource(SOURCE)
        .query("label_values(ltc_run_info, run)")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
    )
    board = (
        dashboard.Dashboard("ltc-scale")
        .uid("ltc-scale")
        .time("now-3h", "now")
        .refresh("10s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").id("datasource").type("prometheus"))
        .with_variable(runs)
        .with_panel(_headline(STATE).text_mode(BigValueTextMode.NAME).span(8))
    )
    for panel in HEADLINES:
        board.with_panel(_headline(panel))
    for title, panels in ROWS.items():
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(_chart(panel))
    return JSONEncoder(indent=2, sort_keys=True).encode(board.build()) + "\n"


def _headline(panel: Panel) -> stat.Panel:
    return (
        stat.Panel()
        .title(panel.title)
        .unit(panel.unit)
        .datasource(SOURCE)
        .with_target(_query(panel).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .color_mode(BigValueColorMode.NONE)
        .graph_mode(BigValueGraphMode.NONE)
        .span(4)
        .height(5)
    )


def _chart(panel: Panel) -> timeseries.Panel:
    return (
        timeseries.Panel()
        .title(panel.title)
        .unit(panel.unit)
        .datasource(SOURCE)
        .with_target(_query(panel).range())
        .legend(common.VizLegendOptions().show_legend(True))
        .axis_soft_min(0)
        .span(8)
        .height(8)
    )


def _query(panel: Panel) -> prometheus.Dataquery:
    def narrowed(metric: re.Match) -> str:
        return metric[1] + "{" + ", ".join(filter(None, ['run=~"$run"', metric[2]])) + "}"

    expression = re.sub(r"\b(ltc_\w+|up)(?:\{(.*?)\})?", narrowed, panel.query)
    return prometheus.Dataquery().ref_id("A").expr(expression).legend_format(f"{{{{run}}}} {panel.legend}".strip())


if __name__ == "__main__":
    OUT.write_text(dashboard_json())
