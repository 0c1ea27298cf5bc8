"""Which images of a task train, and which score. No label of the target's gets past here unless it was asked for."""

import shlex
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ltc_scale.data.reader import ImageSet, joined, open_split
from ltc_scale.data.resaved import TargetSample
from ltc_scale.data.task import Task
from ltc_scale.errors import UserError
from ltc_scale.text import some

MAX_HELD_OUT = 1000
MOST_COPIES = 0.5
"""A source with a larger share of the target's images is the target under another name."""
MOST_RESAVED = 0.1
"""Copies with other bytes are found in a sample and cannot be left out one by one, so fewer of them are allowed."""
LEAK = "This run began with them, so THE TARGET'S LABELS LEAK."


class Roles(NamedTuple):
    """By domain, in the task's order. Labels are positions in the task's classes; a larger one is a class of no
    source."""

    training: list[ImageSet]
    scoring: list[ImageSet]
    notes: list[str]

    @property
    def leaks(self) -> bool:
        return any(LEAK in note for note in self.notes)


def assign_roles(task: Task, holdout: float, *, reveal_target: bool = False) -> Roles:
    order = [*task.classes, *(name for name in task.manifest.classes if name not in set(task.classes))]
    numbers = np.array(list(map({name: number for number, name in enumerate(order)}.get, task.manifest.classes)))
    splits = {
        domain: {
            split: open_split(task.folder, task.manifest, domain, split).relabelled(numbers)
            for split in task.manifest.splits[domain]
        }
        for domain in task.domains
    }
    roles, target = Roles([], [], []), splits[task.target]
    sample = TargetSample(joined(*target.values()), len(task.classes))
    for source in task.sources:
        train = _without_targets_images(task, source, splits[source]["train"].labelled(), target.values(), roles.notes)
        if (share := sample.share_in(train)) > MOST_RESAVED:
            found = f"About {share:.0%} of the labelled images of {source} are those of the target, {task.target}"
            _refuse_or_name_leak(task, source, f"{found}, saved again", roles.notes)
        # Shards are shuffled, so their tail is a fair sample.
        kept = len(train) if "test" in splits[source] else len(train) - min(MAX_HELD_OUT, int(holdout * len(train)))
        roles.training.append(train.select(slice(kept)))
        roles.scoring.append(splits[source].get("test", train.select(slice(kept, None))).labelled())
    for number, (source, scored) in enumerate(zip(task.sources, roles.scoring, strict=True)):
        trained = scored.is_among(roles.training)
        if "test" not in splits[source] and not task.unchecked:
            roles.scoring[number] = scored.select(~trained)
        elif trained.any():
            roles.notes.append(
                f"{trained.sum():,} of the {len(scored):,} images that score {source} are trained on too."
            )

    train, scored = target["train"], target.get("test", target["train"])
    if "test" in target and (shared := scored.is_among([train]).sum()):
        roles.notes.append(
            f"{shared:,} of the {len(scored):,} test images of {task.target} are in its train split too."
        )
    if task.target_labels:
        roles.notes.append(
            f"Images of {task.target} that train with labels, and are not scored: {len(task.target_labels):,}."
        )
    if (unknown := scored.labels >= len(task.classes)).any():
        names = some([order[label] for label in np.unique(scored.labels[unknown])])
        roles.notes.append(
            f"{unknown.sum():,} images of {task.target} are of classes that no source has, and count as wrong: {names}."
        )
    if reveal_target:
        train = train.select(np.isin(train.labels, range(len(task.classes))))
    else:
        train = train.with_only_labels(task.target_labels)
        if (given := scored.is_among([train.labelled()])).all():
            scored = scored.with_only_labels({})
        else:
            scored = scored.select(~given)
    if not len(train):
        raise UserError(
            f"'{task.target}' has no images that this method can train on. Choose another method or domain."
        )
    return Roles([*roles.training, train], [*roles.scoring, scored], roles.notes)


def _without_targets_images(
    task: Task, source: str, train: ImageSet, target: Iterable[ImageSet], notes: list[str]
) -> ImageSet:
    copies = train.is_among(target)
    found = f"{copies.sum():,} of the {len(train):,} labelled images of {source} are also in the target, {task.target}"
    if copies.mean() > (0 if task.unchecked else MOST_COPIES):
        _refuse_or_name_leak(task, source, found, notes)
        return train
    notes += [f"{found}, and are left out."] * int(copies.any())
    return train.select(~copies)


def _refuse_or_name_leak(task: Task, source: str, found: str, notes: list[str]) -> None:
    if task.unchecked:
        notes.append(f"{found}. {LEAK} A new run does not train on them.")
        return
    others = ",".join(name for name in task.sources if name != source)
    remedy = (
        f"Leave it out with {shlex.quote(f'data.sources={others}')}" if others else "Shard a source of other images"
    )
    raise UserError(f"{found}, so training would learn the target's labels. {remedy}.")
