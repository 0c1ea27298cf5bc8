"""All that the rest of ltc-scale knows of a method."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ltc_scale.method.batch import Batch, Features, View
from ltc_scale.method.settings import CommonSettings

MOST_REMEMBERED = 2**15
"""Target images that a model may keep."""
Updates = Sequence[tuple[Tensor, Tensor]]
"""Buffers, each with its next value."""


class Outcome(NamedTuple):
    losses: dict[str, Tensor]
    """Weighted: their sum is the objective."""
    observations: dict[str, Tensor]
    """Scalars that are only logged. Like the losses, they have the same names at every step."""
    target_logits: Tensor | None
    updates: Updates = ()
    """The trainer writes these after the backward pass, unless it skips the step. A method must not write its buffers
    itself: compiled, its backward pass could then read the new values in place of the old."""


Predictor = Callable[[Tensor], tuple[Tensor, dict[str, Tensor]]]
"""From features [B, d] to logits [B, K], and observations [B] of each image."""


class TwoLayers(nn.Module):
    def __init__(self, features: int, classes: int, settings: CommonSettings) -> None:
        super().__init__()
        hidden = features if settings.hidden == "features" else settings.hidden
        self.first, self.second = nn.Linear(features, hidden), nn.Linear(hidden, classes)
        self.activation = nn.Sequential(nn.ReLU(), nn.Dropout(settings.dropout))

    def forward(self, features: Tensor) -> Tensor:
        return self.second(self.activation(self.first(features)))


class Method(nn.Module):
    """A head, and the losses that train it. Only `head` is saved with the model. Buffers are the same on all ranks."""

    Settings: ClassVar[type[CommonSettings]] = CommonSettings
    """Of a method from outside the package: its fields are the keys of the `method` section."""
    uses_target_labels: ClassVar[bool] = False
    trains_on_features: ClassVar[bool] = False
    """Whether a frozen backbone's features suit it as they are. If not, it gets a layer of its own to train."""
    nodes = 0
    """Of its graph, if it has one."""

    def __init__(self, features: int, classes: int, domains: int, settings: Any) -> None:
        super().__init__()
        self.classes, self.domains, self.settings = classes, domains, settings
        self.head = self.build_head(features)

    @classmethod
    def target_views(cls, settings: Any) -> tuple[View, ...]:
        """By default the target is augmented as the sources are, so that BatchNorm treats all domains alike."""
        return ("mixed",)

    @classmethod
    def on_frozen_features(cls) -> "type[Method]":
        """The form of this method for `train.finetune=false`."""
        return cls

    def build_head(self, features: int) -> nn.Module:
        return TwoLayers(features, self.classes, self.settings)

    def forward(self, batch: Batch, progress: Tensor) -> Outcome:
        """`progress` runs from 0 to 1."""
        raise NotImplementedError

    def refresh(self, batches: Iterable[Batch]) -> None:
        """Before scoring or saving: fit any running state to these features, which the averaged weights gave."""

    def study(self, domains: Sequence[Features]) -> None:
        """On frozen features, before the first step: all that the run trains on, with the target last."""

    def adapt(self, domains: Sequence[Features], beat: Callable[[], None]) -> dict[str, float]:
        """On frozen features, before scoring or saving. Long work calls `beat`. Returns observations.

        A method that has `remembered` is also called as fine-tuning ends, with the target alone.
        """
        return {}

    def remembered(self) -> tuple[Tensor, Tensor] | None:
        """The digests and features of the target images that the head holds, which then need no backbone."""
        return None

    def predictor(self, domain: int = -1) -> Predictor:
        """For images of one domain, by default the target. It holds until the weights or buffers change."""
        return lambda features: (self.head(features), {})

    def unadapted(self) -> Predictor | None:
        """The sources' classifier from before adapting, if the head keeps it."""
        return None

    def points(self, features: Tensor) -> Tensor:
        """Of unit length, from the features of many target images: like images lie near each other."""
        return F.normalize(features - features.mean(0), dim=1)

    def source_shares(self) -> Tensor | None:
        """[K]: the class shares by which the sources should be drawn from now on, if not their own."""
        return None

    def adjacency(self) -> Tensor:
        """[nodes, nodes], domain by domain."""
        raise NotImplementedError

    def shared_state(self) -> tuple[list[Tensor], list[float]]:
        """What ranks must agree on: tensors to the last bit, and numbers within rounding."""
        return list(self.buffers()), []

    def ramp(self, progress: Tensor) -> Tensor:
        """An untrained classifier's opinion of the target is noise, so the losses that rest on it start at 0."""
        return (progress / self.settings.ramp).clamp(max=1) if self.settings.ramp else progress.new_ones(())


def reverse_gradient(values: Tensor, scale: Tensor | float = 1.0) -> Tensor:
    """The same values, with their gradient times −`scale`: what makes them opposes what reads them, in one pass."""
    return values.detach() - scale * (values - values.detach())


def write(updates: Updates) -> None:
    for buffer, value in updates:
        buffer.copy_(value)
