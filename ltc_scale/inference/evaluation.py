"""Scoring a model on a domain of a shard folder, which need not be the one that it was trained on."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ltc_scale.data.manifest import Manifest
from ltc_scale.data.pipeline import MAX_THREADS, Loader
from ltc_scale.data.reader import ImageSet, open_split, open_splits, scoring_split
from ltc_scale.data.task import check_sizes
from ltc_scale.errors import UserError, note, suggest
from ltc_scale.inference.model import Model, load_model
from ltc_scale.inference.scoring import Confusion, tally
from ltc_scale.runs.model import ModelCard
from ltc_scale.text import name_key, some


class Evaluation(NamedTuple):
    domain: str
    split: str
    confusion: Confusion


def evaluate(
    folder: Path, shards: Path, manifest: Manifest, domain: str | None, split: str | None, device: str | None
) -> Evaluation:
    known = ModelCard.load(folder).domains
    domain = domain or known[-1]
    checked_splits(shards, manifest, domain)
    split = split or scoring_split(manifest, domain)
    if split not in manifest.splits[domain]:
        raise UserError(f"'{domain}' has no {split} split. Leave --split out.")
    images = open_split(shards, manifest, domain, split).labelled()
    if not len(images):
        raise UserError(f"'{domain}' has no labels to score on. Give another --domain, or use `ltc-scale predict`.")
    if domain not in known:
        note(f"The model has not met '{domain}', and uses the BatchNorm statistics of its target, '{known[-1]}'.")
    elif domain != known[-1] and split == "train":
        note(f"The model learnt from the labels of '{domain}': training's figure is of held-out images alone.")
    model = load_model(folder, device=device, domain=domain if domain in known else None)
    return Evaluation(domain, split, confusion_on(model, images.select(untrained([model], images)), manifest.classes))


def checked_splits(shards: Path, manifest: Manifest, domain: str) -> list[ImageSet]:
    if domain not in manifest.domains:
        raise UserError(f"{shards} has no domain '{domain}'. {suggest(domain, manifest.domains)}")
    check_sizes(shards, manifest, domain)
    return open_splits(shards, manifest, domain)


def was_labelled(model: Model, images: ImageSet) -> np.ndarray:
    """For each image, whether the user's label for it was trained on."""
    known = set(map(bytes.fromhex, model.card.labelled))
    return np.array([digest in known for digest in images.digests()], bool) if known else np.zeros(len(images), bool)


def untrained(models: Iterable[Model], images: ImageSet) -> np.ndarray:
    """Which images may be scored."""
    trained = np.any([was_labelled(model, images) for model in models], axis=0)
    if trained.all():
        raise UserError("All of these images were trained on with their labels. Label others: `suggest --random`.")
    if trained.any():
        note(f"{trained.sum():,} images were trained on with their labels, and are not scored.")
    return ~trained


def confusion_on(model: Model, images: ImageSet, stored_classes: list[str]) -> Confusion:
    classes, labels = _matched(model.classes, stored_classes, images.labels)
    with tqdm(total=len(images), unit=" images", leave=False, disable=None) as bar:
        return Confusion(
            classes, tally(model.classifier.predictor, stored_features(model, images), labels, bar.update).pairs
        )


def stored_features(model: Model, images: ImageSet) -> Iterator[Tensor]:
    """A batch [B, d] at a time, in the images' order, through the pipeline that training scores with."""
    # The classifier normalises, so the pipeline only scales to the range from 0 to 1.
    loader = Loader(model.image_size, (0.0,) * 3, (1.0,) * 3, model.device, min(torch.get_num_threads(), MAX_THREADS))
    known = [model.remembered.get(digest) for digest in images.digests()] if model.remembered else [None] * len(images)
    new = loader.whole(images.select(np.array([row is None for row in known], bool)), model.batch_size)
    computed = chain.from_iterable(map(model.classifier.features, new))
    for start in range(0, len(known), model.batch_size):
        yield torch.stack([next(computed) if row is None else row for row in known[start : start + model.batch_size]])


def all_features(model: Model, images: ImageSet) -> Tensor:
    with tqdm(total=len(images), unit=" images", leave=False, disable=None) as bar:
        return torch.cat([(bar.update(len(batch)), batch)[1] for batch in stored_features(model, images)])


def _matched(known: list[str], stored: list[str], labels: np.ndarray) -> tuple[list[str], list[int]]:
    """The model's classes and then any others that the images have, and the labels as positions in that list."""
    position = {name_key(name): number for number, name in enumerate(known)}
    present = [stored[label] for label in np.unique(labels)]
    others = [name for name in present if name_key(name) not in position]
    if others == present:
        raise UserError(
            f"The model knows none of these classes: {some(others)}. Give shards of its own: {some(known)}."
        )
    if others:
        note(f"The model does not know these classes, so their images count as wrong: {some(others)}.")
    position |= {name_key(name): number for number, name in enumerate(others, len(known))}
    return [*known, *others], np.array([position.get(name_key(name), -1) for name in stored])[labels].tolist()
