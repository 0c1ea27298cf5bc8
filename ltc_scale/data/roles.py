"""Which images of a task train, and which score."""

from typing import NamedTuple

from ltc_scale.data.reader import ImageSet, open_split, scoring_split
from ltc_scale.data.task import Task
from ltc_scale.errors import UserError

MAX_HELD_OUT = 1000


class Roles(NamedTuple):
    """By domain, in the task's order."""

    training: list[ImageSet]
    scoring: list[ImageSet]


def assign_roles(task: Task, holdout: float, *, reveal_target: bool = False) -> Roles:
    """The target's training images lose their labels here, so nothing downstream can read them."""
    roles = Roles([], [])
    for domain in task.domains:
        train = open_split(task.folder, task.manifest, domain, "train")
        split = scoring_split(task.manifest, domain)
        scoring = open_split(task.folder, task.manifest, domain, split) if split == "test" else train
        if domain == task.target:
            train = train.labelled() if reveal_target else train.without_labels()
        elif split == "test":
            train, scoring = train.labelled(), scoring.labelled()
        else:
            # Shards are shuffled, so their tail is a fair sample.
            train = train.labelled()
            kept = len(train) - min(MAX_HELD_OUT, int(holdout * len(train)))
            train, scoring = train.select(slice(kept)), train.select(slice(kept, None))
        if not len(train):
            raise UserError(f"'{domain}' has no images that this method can train on. Choose another method or domain.")
        roles.training.append(train)
        roles.scoring.append(scoring)
    return roles
