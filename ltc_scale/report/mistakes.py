"""The classes that a model confuses most on the target, with examples."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ltc_scale.data.manifest import UNLABELLED
from ltc_scale.data.reader import ImageSet
from ltc_scale.inference.scoring import Confusion
from ltc_scale.report.drawing import thumbnail

PAIRS = 10
EXAMPLES = 6
CLOSE_CALL = 0.5
"""The model hesitates when its second choice is at least this likely, relative to its first."""


class Pair(NamedTuple):
    first: str
    second: str
    images: int
    examples: list[bytes]


class Mistakes(NamedTuple):
    labelled: bool
    """If so, a pair is a class and what it was taken for. If not, it is two that the model hesitates between."""
    images: int
    pairs: list[Pair]


def mistakes(images: ImageSet, classes: list[str], chances: Tensor, choices: Tensor) -> Mistakes:
    """`chances` and `choices` are [images, 2]: each image's two likeliest classes."""
    (best, runner_up), counted = chances.cpu().numpy().T, images.labels != UNLABELLED
    if labelled := bool(counted.any()):
        first, second, total = images.labels, choices[:, 0].cpu().numpy(), int(counted.sum())
    else:
        (first, second), total = np.sort(choices.cpu().numpy()).T, len(images)
        counted = runner_up >= CLOSE_CALL * best
    confusion = Confusion(classes, Counter(zip(first[counted].tolist(), second[counted].tolist(), strict=True)))
    pairs = []
    for one, other, count in confusion.mistakes()[:PAIRS]:
        rows = np.flatnonzero(counted & (first == one) & (second == other))[:EXAMPLES]
        pairs.append(Pair(classes[one], classes[other], count, list(map(thumbnail, images.read(rows)))))
    return Mistakes(labelled, total, pairs)
