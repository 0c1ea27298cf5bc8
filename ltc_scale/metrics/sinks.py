"""Where a run's records go."""

from collections.abc import Callable

from ltc_scale.config.schema import Resolved
from ltc_scale.metrics import RunFacts, Sink
from ltc_scale.metrics.prometheus import PrometheusSink
from ltc_scale.metrics.prometheus_metrics import Vitals
from ltc_scale.metrics.terminal import TerminalSink
from ltc_scale.metrics.trackers import open_trackers
from ltc_scale.runs.folder import RunFolder
from ltc_scale.runs.history import HistorySink


def open_sinks(facts: RunFacts, config: Resolved, folder: RunFolder, vitals: Callable[[], Vitals]) -> list[Sink]:
    history = HistorySink(folder.metrics, facts.first_step)
    prometheus = PrometheusSink(facts, config.monitoring, vitals)
    for record in folder.history():  # So that a resumed run shows its accuracy before it is scored again.
        prometheus.write(record)
    return [history, TerminalSink(facts), prometheus, *open_trackers(facts, config, folder.metrics)]
