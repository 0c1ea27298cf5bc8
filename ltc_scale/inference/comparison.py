"""What a few checked images say of a model: its accuracy, and whether it beats another by more than chance."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import binomtest

from ltc_scale.data.reader import joined
from ltc_scale.data.target_labels import read_labels
from ltc_scale.data.task import open_manifest
from ltc_scale.inference.evaluation import all_features, checked_splits, untrained
from ltc_scale.inference.model import Model, load_model
from ltc_scale.inference.scoring import answers
from ltc_scale.method.interface import Predictor
from ltc_scale.runs.folder import find_model, find_run
from ltc_scale.runs.model import ModelCard

LEVEL = 0.05
NO_BASELINE = (
    "This run adapted from its first step, so it keeps no classifier from before. To compare, train it again with "
    "method.name=source_only, and give that run as --against."
)


class Accuracy(NamedTuple):
    right: int
    images: int

    def interval(self) -> tuple[float, float]:
        """Wilson's, in percent."""
        low, high = binomtest(self.right, self.images).proportion_ci(1 - LEVEL, "wilson")
        return 100 * low, 100 * high

    def as_json(self) -> dict[str, Any]:
        return {**self._asdict(), "accuracy": 100 * self.right / self.images, "interval": self.interval()}

    def __str__(self) -> str:
        low, high = self.interval()
        share = f"{self.right / self.images:.1%} ({self.right:,} of {self.images:,})"
        return f"{share}; {1 - LEVEL:.0%} interval {low:.1f} to {high:.1f}%"


class Comparison(NamedTuple):
    """Whether each of the same images was labelled rightly."""

    ours: np.ndarray
    theirs: np.ndarray | None
    their_name: str

    def as_json(self) -> dict[str, Any]:
        found = _accuracy(self.ours).as_json()
        if self.theirs is None:
            return found
        gained, lost, chance = self._difference(self.theirs)
        other = {"name": self.their_name, **_accuracy(self.theirs).as_json()}
        return found | {"against": other, "gained": gained, "lost": lost, "p_value": chance}

    def as_text(self) -> str:
        lines = [f"This model: {_accuracy(self.ours)}"]
        if self.theirs is None:
            lines.append(NO_BASELINE)
        else:
            gained, lost, chance = self._difference(self.theirs)
            side = "better" if gained > lost else "worse"
            verdict = f"It is {side}, by more than chance" if chance < LEVEL else "That is within chance"
            lines += [
                f"{self.their_name}: {_accuracy(self.theirs)}",
                f"This model alone is right on {gained:,}, and alone wrong on {lost:,}. {verdict} (p = {chance:.2g}).",
            ]
        return "\n".join(lines)

    def _difference(self, theirs: np.ndarray) -> tuple[int, int, float]:
        """McNemar's exact test: only the images on which the two differ count."""
        gained, lost = int((self.ours & ~theirs).sum()), int((theirs & ~self.ours).sum())
        return gained, lost, binomtest(gained, gained + lost).pvalue if gained + lost else 1.0


def compare_on_labels(
    path: Path, against: Path | None, shards: Path, file: Path, domain: str | None, device: str | None
) -> Comparison:
    """The model at `path` beside the one at `against` or, by default, the sources' classifier from before adapting."""
    model = _model_for(path, domain, device)
    images = joined(*checked_splits(shards, open_manifest(shards), domain or model.domains[-1]))
    labels = read_labels(file, domain or model.domains[-1], images.paths(), model.classes)
    first_stage = find_run(path.expanduser()).first_stage
    other_path = against or (first_stage.model if first_stage.has_model() and not model.card.frozen else None)
    other = _model_for(other_path, domain, device) if other_path else model

    images, truth = images.select(np.array(list(labels))), np.array(model.classes)[list(labels.values())]
    scored = untrained([model, other], images)
    features = {each: all_features(each, images.select(scored)) for each in {model, other}}

    def is_right(each: Model, predictor: Predictor) -> np.ndarray:
        return np.array(each.classes)[answers(predictor, features[each])] == truth[scored]

    baseline = other.classifier.predictor if against else other.classifier.method.unadapted()
    theirs = is_right(other, baseline) if baseline else None
    return Comparison(is_right(model, model.classifier.predictor), theirs, str(against or "Before adapting"))


def _model_for(path: Path, domain: str | None, device: str | None) -> Model:
    known = ModelCard.load(folder := find_model(path)).domains
    return load_model(folder, device=device, domain=domain if domain in known else None)


def _accuracy(is_right: np.ndarray) -> Accuracy:
    return Accuracy(int(is_right.sum()), len(is_right))
