"""Scoring a model on a domain of a shard folder, which need not be the one that it was trained on."""

import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from ltc_scale.data.manifest import Manifest
from ltc_scale.data.reader import ImageSet, open_split, scoring_split
from ltc_scale.data.sharding.catalogue import name_key, some
from ltc_scale.data.task import check_sizes
from ltc_scale.errors import UserError, suggest
from ltc_scale.inference.confusion import Confusion
from ltc_scale.inference.folder import ModelCard
from ltc_scale.inference.model import Model, load_model
from ltc_scale.inference.stored_images import stored_features


class Evaluation(NamedTuple):
    domain: str
    split: str
    confusion: Confusion


def evaluate(
    folder: Path, shards: Path, manifest: Manifest, domain: str | None, split: str | None, device: str | None
) -> Evaluation:
    known = ModelCard.load(folder).domains
    domain = domain or known[-1]
    if domain not in manifest.domains:
        raise UserError(f"--domain: {shards} has no domain '{domain}'. {suggest(domain, manifest.domains)}")
    split = split or scoring_split(manifest, domain)
    if split not in manifest.splits[domain]:
        raise UserError(f"'{domain}' has no {split} split. Leave --split out.")
    check_sizes(shards, manifest, domain)
    images = open_split(shards, manifest, domain, split).labelled()
    if not len(images):
        raise UserError(f"'{domain}' has no labels to score on. Give another --domain, or use `ltc-scale predict`.")
    if domain not in known:
        _note(f"The model has not met '{domain}', and uses the BatchNorm statistics of its target, '{known[-1]}'.")
    elif domain != known[-1] and split == "train":
        _note(f"The model learnt from the labels of '{domain}': training's figure is of held-out images alone.")
    model = load_model(folder, device=device, domain=domain if domain in known else None)
    return Evaluation(domain, split, confusion_on(model, images, manifest.classes))


def confusion_on(model: Model, images: ImageSet, stored_classes: list[str]) -> Confusion:
    classes, labels = _matched(model.classes, stored_classes, images.labels)
    predicted = []
    with tqdm(total=len(images), unit=" images", leave=False, disable=None) as bar:
        for features in stored_features(model, images):
            predicted.append(model.classifier.classify(features).argmax(1))
            bar.update(len(features))
    return Confusion(classes, Counter(zip(labels, torch.cat(predicted).tolist(), strict=True)))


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
        _note(f"The model does not know these classes, so their images count as wrong: {some(others)}.")
    position |= {name_key(name): number for number, name in enumerate(others, len(known))}
    return [*known, *others], np.array([position.get(name_key(name), -1) for name in stored])[labels].tolist()


def _note(text: str) -> None:
    print(text, file=sys.stderr)
