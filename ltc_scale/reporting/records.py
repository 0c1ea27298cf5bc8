"""What a run tells the world: one record for each logged step, passed to every sink."""

from typing import Protocol

from pydantic import BaseModel


class RunFacts(BaseModel):
    """What does not change while a job runs."""

    run_dir: str
    method: str
    domains: list[str]
    """The target is last."""
    classes: int
    graph_nodes: int
    ranks: int
    first_step: int
    last_step: int


class Record(BaseModel):
    """A line of metrics.jsonl. Losses, rates and times are means since the line before; what is None is left out."""

    step: int
    progress: float
    time: float
    """Seconds since 1970."""
    learning_rate: float
    loss: float | None = None
    losses: dict[str, float] = {}
    gradient_norm: float | None = None
    skipped_steps: int
    """Since the run began."""
    images_per_second: float | None = None
    """On all ranks together. An image counts once, however many views show it."""
    mean_images_per_second: float | None = None
    """Since the job began, less its first steps."""
    views_per_second: float | None = None
    step_seconds: float | None = None
    data_wait_seconds: float | None = None
    """Of the rank that waited longest."""
    seconds_left: float | None = None
    rank_step_seconds: list[float] | None = None
    rank_own_seconds: list[float] | None = None
    """Each rank's wait for data and forward pass: the part of a step in which it waits for no other."""
    rank_gpu_memory_bytes: list[float] | None = None
    checkpoint_time: float | None = None
    pseudo_label_rate: float | None = None
    neighbour_weight: float | None = None
    own_class_share: float | None = None
    """For source images, the share of neighbour weight that lies on their own class."""
    predicted_classes: float | None = None
    """How many classes recent target predictions use, in effect."""
    collapsed_steps: int | None = None
    """Steps in a row in which that has been few enough to count as a collapse."""
    accuracy: dict[str, float] | None = None
    """In percent by domain, at steps with an evaluation: held-out images for a source."""
    target_score: float | None = None
    """From 0 to 1, and needs no labels."""


class Sink(Protocol):
    def write(self, record: Record) -> None: ...

    def close(self, ending: str) -> None:
        """`ending` is finished, stopped, non_finite, collapsed, ranks_disagree or failed."""
