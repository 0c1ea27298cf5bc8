"""metrics.jsonl: a record for each logged step."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ltc_scale.errors import UserError
from ltc_scale.storage import write_whole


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
    observations: dict[str, float] | None = None
    """The method's other observations."""
    predicted_classes: float | None = None
    """How many classes recent target predictions use, in effect."""
    collapsed_steps: int | None = None
    """Steps in a row in which that has been few enough to count as a collapse."""
    accuracy: dict[str, float] | None = None
    """In percent by domain, at steps with an evaluation: held-out images for a source."""
    scored_images: dict[str, int] | None = None
    """How many images each accuracy is of."""
    target_score: float | None = None
    """From 0 to 1, and needs no labels."""
    target_observations: dict[str, float] | None = None
    """At steps with an evaluation, what the method observed of the target's images."""

    def method_figures(self) -> dict[str, float]:
        """Its losses and observations, each as `GROUP/NAME`."""
        observed = self.model_dump(include=set(OBSERVATION_FIELDS), exclude_none=True) | (self.observations or {})
        groups = {"losses": self.losses, "observations": observed, "target_observations": self.target_observations}
        return {f"{group}/{name}": value for group, values in groups.items() for name, value in (values or {}).items()}


OBSERVATION_FIELDS = ("pseudo_label_rate", "neighbour_weight", "own_class_share")
"""The observations that have a field of their own."""


class HistorySink:
    def __init__(self, path: Path, first_step: int) -> None:
        """Steps past the checkpoint that the run resumes from will be taken again, so their lines go."""
        self.path = path
        write_whole(path, b"".join(_line(record) for record in read_history(path) if record.step <= first_step))

    def write(self, record: Record) -> None:
        try:
            with self.path.open("ab") as file:
                file.write(_line(record))
        except OSError as error:
            raise UserError(
                f"{self.path} could not be written: {error.strerror}. Checkpoints are intact. Make room, and the same "
                "command resumes."
            ) from None

    def close(self, ending: str) -> None:
        pass


def read_history(path: Path) -> Iterator[Record]:
    return read_records(path.read_bytes() if path.exists() else b"")


def read_records(lines: bytes) -> Iterator[Record]:
    """A line that a crash cut short is passed over."""
    for line in lines.splitlines():
        try:
            yield Record.model_validate_json(line)
        except ValidationError:
            continue


def _line(record: Record) -> bytes:
    return record.model_dump_json(exclude_none=True).encode() + b"\n"
