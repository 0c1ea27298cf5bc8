"""The target images whose labels would help most, or a fair sample of them."""

from pathlib import Path

import numpy as np
import torch

from ltc_scale.data.manifest import Manifest
from ltc_scale.errors import UserError
from ltc_scale.inference.evaluation import all_features, checked_splits, was_labelled
from ltc_scale.inference.groups import leaders
from ltc_scale.inference.model import Model
from ltc_scale.inference.scoring import answers, probabilities
from ltc_scale.text import csv_line, path_cell

CANDIDATES_PER_LABEL, MOST_CANDIDATES = 128, 2**15
BASE_WEIGHT = 0.1
"""Of an image that nothing speaks against. Whole groups can be confidently wrong."""


def suggestions(model: Model, shards: Path, manifest: Manifest, count: int, seed: int | None) -> list[bytes]:
    """Lines of a CSV. With a `seed`, the images are drawn at random. None was trained on with its label."""
    images = checked_splits(shards, manifest, model.domains[-1])[0]
    if (labelled := was_labelled(model, images)).all():
        raise UserError("The model was trained on the label of every target image, so there is none to suggest.")
    if seed is None:
        # Shards are shuffled, so their first images are a fair sample.
        candidates = (~labelled).cumsum() <= min(MOST_CANDIDATES, CANDIDATES_PER_LABEL * count)
        images = images.select(candidates)
        features = all_features(model, images)
        chosen = _most_telling(model, features, labelled[candidates], count)
        images, features = images.select(chosen), features[chosen]
    else:
        free = np.flatnonzero(~labelled)
        images = images.select(np.random.default_rng(seed).permutation(free)[:count])
        features = all_features(model, images)
    guesses = (model.classes[answer] for answer in answers(model.classifier.predictor, features))
    rows = zip(map(path_cell, images.paths()), guesses, strict=True)
    return [csv_line(["path", "guess", "label"]), *(csv_line([*row, None]) for row in rows)]


def _most_telling(model: Model, features: torch.Tensor, labelled: np.ndarray, count: int) -> np.ndarray:
    """The middles of groups, the more of them where the sources' classifier doubts the model's answers."""
    method, given = model.classifier.method, answers(model.classifier.predictor, features)
    belief = probabilities(method.unadapted() or model.classifier.predictor, features)[range(len(given)), given]
    taken = torch.from_numpy(np.flatnonzero(labelled))
    return leaders(method.points(features), count, 1 - belief + BASE_WEIGHT, taken).cpu().numpy()
