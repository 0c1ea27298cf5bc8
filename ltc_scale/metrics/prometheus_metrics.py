"""A run's figures under their Prometheus names. Labels are bounded by its domains, ranks and method."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ltc_scale.metrics import RunFacts
from ltc_scale.runs.history import Record

STATES = ("training", "finished", "stopped", "non_finite", "collapsed", "ranks_disagree")

GAUGES = {
    "step": ("step", "The last logged step."),
    "progress": ("progress_ratio", "The share of the run that is done."),
    "seconds_left": ("time_left_seconds", "Training time left, at the mean rate."),
    "images_per_second": ("images_per_second", "Training images a second on all ranks, over the last logged steps."),
    "mean_images_per_second": ("mean_images_per_second", "Training images a second on all ranks, since the job began."),
    "step_seconds": ("step_duration_seconds", "The time that a step takes."),
    "data_wait_seconds": ("data_wait_seconds", "Time in a step spent waiting for data, on the rank that waits most."),
    "learning_rate": ("learning_rate", "The backbone's learning rate."),
    "gradient_norm": ("gradient_norm", "The gradient's norm before clipping."),
    "pseudo_label_rate": ("pseudo_label_ratio", "The share of target images whose pseudo-label is accepted."),
    "neighbour_weight": ("neighbour_weight", "The share of an image's edge weight that goes to prototypes."),
    "own_class_share": ("own_class_ratio", "The share of a source image's neighbour weight that is on its class."),
    "predicted_classes": ("predicted_classes", "How many classes recent target predictions use, in effect."),
    "collapsed_steps": ("collapsed_steps", "Steps in a row in which target predictions have counted as collapsed."),
}
GAUGES_BY_RANK = {
    "rank_step_seconds": ("rank_step_duration_seconds", "The time that a step takes on each rank."),
    "rank_own_seconds": ("rank_own_seconds", "Each rank's data wait and forward pass, in which it waits for no other."),
    "rank_gpu_memory_bytes": ("rank_gpu_memory_bytes", "The most GPU memory that torch has held on each rank."),
}
"""From a record's field to the metric's name and help."""


class Vitals(NamedTuple):
    """What is read at the moment of a scrape, since it matters most when no records come."""

    quiet_seconds: float
    timeout_seconds: float
    checkpoint_time: float | None


@dataclass(eq=False)
class RunCollector:
    """A figure that the run does not have is left out, never shown as 0."""

    facts: RunFacts
    vitals: Callable[[], Vitals]
    state: str = "training"
    latest: Record | None = None
    scored: Record | None = None

    def note(self, record: Record) -> None:
        self.latest = record
        if record.accuracy is not None:
            self.scored = record

    def collect(self) -> Iterator[Metric]:
        metrics = [*self._job(), *_step(self.latest), *_scores(self.scored, self.facts.domains[-1])]
        return (metric for metric in metrics if metric.samples)

    def _job(self) -> Iterator[Metric]:
        facts, vitals = self.facts, self.vitals()
        description = {(facts.method, facts.domains[-1]): 1}
        yield _gauges("run_info", "The run's method and target.", ["method", "target"], description)
        states = {(state,): state == self.state for state in STATES}
        yield _gauges("run_state", "1 for the state that the run is in.", ["state"], states)
        yield _gauge("ranks", "The job's ranks.", facts.ranks)
        yield _gauge("classes", "The task's classes.", facts.classes)
        yield _gauge("resumed_from_step", "The step at which this job began.", facts.first_step)
        yield _gauge("last_step", "The step at which the run ends.", facts.last_step)
        yield _gauge("quiet_seconds", "Time since the last training or evaluation batch.", vitals.quiet_seconds)
        yield _gauge("timeout_seconds", "The quiet time at which the job ends itself.", vitals.timeout_seconds)
        yield _gauge("checkpoint_timestamp_seconds", "When the newest checkpoint was whole.", vitals.checkpoint_time)


def _step(record: Record | None) -> Iterator[Metric]:
    if record is None:
        return
    for field, (name, text) in GAUGES.items():
        yield _gauge(name, text, getattr(record, field))
    for field, (name, text) in GAUGES_BY_RANK.items():
        by_rank = {(str(rank),): value for rank, value in enumerate(getattr(record, field) or [])}
        yield _gauges(name, text, ["rank"], by_rank)
    losses = {(term,): value for term, value in record.losses.items()}
    yield _gauges("loss", "Each weighted loss; their sum is the objective.", ["term"], losses)
    yield _by_name("observation", "Each of the method's other observations.", record.observations)
    yield CounterMetricFamily("ltc_skipped_steps", "Steps skipped as not finite.", record.skipped_steps)


def _scores(record: Record | None, target: str) -> Iterator[Metric]:
    if record is None:
        return
    accuracy = {
        (domain, "target" if domain == target else "source"): percent / 100
        for domain, percent in (record.accuracy or {}).items()
    }
    yield _gauges("accuracy_ratio", "Accuracy at the last evaluation.", ["domain", "role"], accuracy)
    yield _gauge("target_score", "The label-free score at the last evaluation, from 0 to 1.", record.target_score)
    yield _by_name("target_observation", "What the method observed at the last evaluation.", record.target_observations)


def _by_name(name: str, text: str, values: dict[str, float] | None) -> Metric:
    return _gauges(name, text, ["name"], {(key,): value for key, value in (values or {}).items()})


def _gauge(name: str, text: str, value: float | None) -> Metric:
    return GaugeMetricFamily(f"ltc_{name}", text, value)


def _gauges(name: str, text: str, labels: list[str], values: Mapping) -> Metric:
    family = GaugeMetricFamily(f"ltc_{name}", text, labels=labels)
    for label_values, value in values.items():
        family.add_metric(label_values, float(value))
    return family
