"""run.json and result.json: what a run is, and what came of it."""

from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Self, cast

from ltc_scale.config.loading import KEYS, recipe_values
from ltc_scale.config.schema import Config, Resolved
from ltc_scale.data.task import Task
from ltc_scale.storage import Document, file_sha256
from ltc_scale.text import some

FIRST_RELEASE = "0.1.0"
CHANGED_DEFAULTS = ("method.follow_shares", "method.target_graph")
"""Since the first release. A run that it began keeps the values that it recorded."""
OF_THE_TASK = (
    "the data's",
    "the target labels'",
    "data.target ",
    "data.sources",
    "data.holdout",
    "method.name",
    "run.",
)


class Result(Document):
    FILE: ClassVar[str] = "result.json"
    KIND: ClassVar[str] = "result"

    format_version: int = 2
    method: str
    target: str
    seed: int
    uses_target_labels: bool
    """Whether the scored images' labels reached training: the oracle's, through a model that had this target as a
    source, or in a run of the first release whose sources held target images."""
    target_accuracy: float | None
    """In percent, of the model in the run's folder; None if the target has no labels."""
    target_images: int
    source_accuracy: dict[str, float]
    """In percent, on images that were not trained on."""
    source_images: dict[str, int] = {}  # noqa: RUF012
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
    version: str = FIRST_RELEASE
    """Of ltc-scale, as it finished the run."""
    finetuned: bool = True
    agreement: float | None = None
    """The share of target images for which their graph keeps the classifier's answer."""
    target_shares: dict[str, float] = {}  # noqa: RUF012
    """An estimate: the share of the target's images that the model gives to each class."""
    target_labels_used: int = 0

    def describe_shares(self) -> str:
        ranked = sorted(self.target_shares.items(), key=lambda pair: -pair[1])
        rare = sum(share < 0.1 / len(ranked) for _, share in ranked)
        shares = some([f"{name} {share:.1%}" for name, share in ranked], 5)
        return f"Estimated shares of the target: {shares}." + f" Rare or absent: {rare} of {len(ranked)}." * bool(rare)

    def summary(self) -> str:
        if self.target_accuracy is None:
            return f"{self.target} has no labels to score on; its label-free score is {self.target_score:.3f}."
        return f"Accuracy on {self.target}: {self.target_accuracy:.2f}% of {self.target_images:,} images."


class RunCard(Document):
    FILE: ClassVar[str] = "run.json"
    KIND: ClassVar[str] = "run"

    format_version: int = 2
    data_checksum: str
    config: Config
    """As the last start resolved it."""
    weights_checksum: str | None = None
    """Of the weights file that the run began from, if it was given one. The file may move, or go."""
    labels_checksum: str | None = None
    """Of the target labels that it trains on, however their file is laid out."""
    automatic: list[str] = []  # noqa: RUF012
    """The keys that were `auto`. They keep what they came to, whatever machine or release resumes the run."""
    begun_with: str = FIRST_RELEASE
    """The version of ltc-scale."""

    @classmethod
    def migrated(cls, content: dict[str, Any]) -> dict[str, Any]:
        if content["format_version"] == 1:
            content["config"]["train"]["finetune"] = True
            content["config"]["data"]["source_images"] = None
            content["config"]["train"]["teaching"] = 0
            content["config"]["method"] |= {"follow_shares": False, "target_graph": False}
            content["automatic"] = list(KEYS)  # It did not record which.
        return content

    @classmethod
    def of(cls, given: Config, resolved: Resolved, task: Task) -> Self:
        config = cast(Config, resolved.model_copy(deep=True))
        config.data.shards, config.data.sources = task.folder.absolute(), task.sources
        weights = config.model.pretrained
        return cls(
            data_checksum=task.manifest.checksum(),
            config=config,
            weights_checksum=file_sha256(weights)[:16] if isinstance(weights, Path) and weights.is_file() else None,
            labels_checksum=sha256(repr(task.target_labels).encode()).hexdigest()[:16] if task.target_labels else None,
            automatic=[key for key, value in recipe_values(given).items() if value == "auto"],
            begun_with=version("ltc-scale"),
        )

    def fill_in(self, given: Config) -> Config:
        """`given`, with this run's values for what it leaves open."""
        filled, values = given.model_copy(deep=True), recipe_values(given)
        keys = [key for key in self.automatic if values.get(key) == "auto"]
        if self.begun_with == FIRST_RELEASE:
            keys += [key for key in CHANGED_DEFAULTS if key in values and key not in given._typed]
        for section, name in (key.split(".") for key in keys):
            recorded = getattr(self.config, section)
            setattr(getattr(filled, section), name, getattr(recorded, name, values[f"{section}.{name}"]))
        return filled

    def differences(self, earlier: "RunCard") -> list[str]:
        old, new = earlier._identity(), self._identity()
        if earlier.weights_checksum and self.weights_checksum:
            key = "the weights file's checksum"
            old[key], new[key] = earlier.weights_checksum, self.weights_checksum
        return [f"{key} was {old[key]} and is now {new[key]}" for key in new if key in old and old[key] != new[key]]

    def differences_of_task(self, earlier: "RunCard") -> list[str]:
        """Those that keep one run's frozen stage from leading to the other's fine-tuning."""
        return [line for line in self.differences(earlier) if line.startswith(OF_THE_TASK)]

    def _identity(self) -> dict[str, Any]:
        recipe = recipe_values(self.config)
        if isinstance(self.config.model.pretrained, Path):
            recipe["model.pretrained"] = "a file"
        if self.config.train.steps:
            recipe["train.epochs"] = recipe["train.min_steps"] = recipe["train.max_steps"] = None
        return {
            "the data's checksum": self.data_checksum[:16],
            "the target labels' checksum": self.labels_checksum,
            **recipe,
        }
