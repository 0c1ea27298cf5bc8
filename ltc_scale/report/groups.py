"""The groups that a model finds in the target, so that a wrong one is seen without any label."""

from typing import NamedTuple

from torch import Tensor

from ltc_scale.data.reader import ImageSet
from ltc_scale.inference.groups import groups
from ltc_scale.report.drawing import thumbnail

GROUPS_PER_CLASS, MOST_GROUPS, IMAGES_PER_GROUP = 2, 120, 5
EXAMPLES = 6


class Group(NamedTuple):
    label: str
    images: int
    share: float
    """Of its images, that were given this class."""
    examples: list[bytes]


def target_groups(images: ImageSet, classes: list[str], points: Tensor, answers: Tensor) -> list[Group]:
    """By class, and the largest first within one. Examples run from a group's middle to halfway out."""
    count = max(1, min(GROUPS_PER_CLASS * len(classes), MOST_GROUPS, len(images) // IMAGES_PER_GROUP))
    found = []
    for rows in groups(points, count):
        label = int(answers[rows].bincount().argmax())
        given = rows[answers[rows] == label]
        shown = given[:: max(1, len(given) // (2 * EXAMPLES))][:EXAMPLES].cpu().numpy()
        found.append(Group(classes[label], len(rows), len(given) / len(rows), list(map(thumbnail, images.read(shown)))))
    return sorted(found, key=lambda group: group.label)
