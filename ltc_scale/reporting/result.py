"""result.json."""

from typing import ClassVar

from ltc_scale.storage import Document


class Result(Document):
    FILE: ClassVar[str] = "result.json"
    KIND: ClassVar[str] = "result"

    format_version: int = 1
    method: str
    target: str
    seed: int
    uses_target_labels: bool
    """True for the oracle alone."""
    target_accuracy: float | None
    """In percent, of the model in the run's folder; None if the target has no labels."""
    target_images: int
    source_accuracy: dict[str, float]
    """In percent, on images that were not trained on."""
    target_score: float
    """From 0 to 1, and needs no labels."""
    steps: int
    skipped_steps: int
    resumed_from: int
    """The step at which the last start began."""
    images_per_second: float | None
    device: str
    ranks: int
    compiled: bool | None = None
    captured: bool | None = None
    """What the last start ran; None if its release did not say."""
    graph_nodes: int
    graph_digests: list[str]
    neighbour_weight: float | None
    """Of the saved model, on the target's images."""
    own_class_share: float | None
    """Over the last logged steps, on source images."""

    def summary(self) -> str:
        if self.target_accuracy is None:
            return f"{self.target} has no labels to score on; its label-free score is {self.target_score:.3f}."
        return f"Accuracy on {self.target}: {self.target_accuracy:.2f}% of {self.target_images:,} images."
