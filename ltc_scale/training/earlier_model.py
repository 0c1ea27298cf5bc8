"""What a stage takes over from an earlier model: `model.start_from`'s weights, or the frozen stage's answers."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from ltc_scale.backbones.build import Backbone, build_backbone
from ltc_scale.config.schema import Config, Resolved
from ltc_scale.data.reader import ImageSet
from ltc_scale.data.roles import Roles
from ltc_scale.errors import UserError
from ltc_scale.inference.scoring import probabilities
from ltc_scale.method.interface import Method
from ltc_scale.runs.folder import find_model
from ltc_scale.runs.model import WEIGHTS, Learnt, ModelCard, read_model, read_weights
from ltc_scale.text import name_key

TAUGHT_SHARE = 0.6
"""Of the images that the frozen stage gave to each class, the surest."""
STATISTICS = {"running_mean": "means", "running_var": "variances"}


def with_settings_of_start(given: Config) -> Config:
    """The earlier model's backbone and size, and whether it was fine-tuned, fill what `given` leaves open."""
    if given.model.start_from is None:
        return given
    config, folder = given.model_copy(deep=True), find_model(given.model.start_from)
    card, model = ModelCard.load(folder), config.model
    if model.backbone not in ("auto", card.backbone):
        raise UserError(f"model.start_from is a {card.backbone}, not a {model.backbone}. Set model.backbone to that.")
    if model.pretrained != "auto":
        raise UserError("model.start_from and model.pretrained both give the first weights. Leave one out.")
    model.backbone, model.pretrained = card.backbone, folder.absolute() / WEIGHTS
    config.data.image_size = card.image_size if config.data.image_size == "auto" else config.data.image_size
    config.train.finetune = not card.frozen if config.train.finetune == "auto" else config.train.finetune
    return config


def first_backbone(config: Resolved, with_weights: bool) -> Backbone:
    model, side = config.model, config.data.image_size
    if not (with_weights and model.start_from):
        return build_backbone(model.backbone, side, with_weights and model.pretrained)
    backbone, (card, stored) = build_backbone(model.backbone, side), read_weights(find_model(model.start_from))
    prefix = "backbone.0." if card.frozen else "backbone."
    for name, tensor in backbone.network.state_dict().items():
        layer, _, kind = name.rpartition(".")
        if kind != "num_batches_tracked":
            found = stored[f"{prefix}{layer}.{STATISTICS[kind]}"][-1] if kind in STATISTICS else stored[prefix + name]
            if found.shape != tensor.shape:
                raise UserError(f"model.start_from takes images of {card.image_size} px. Set data.image_size to that.")
            tensor.copy_(found)
    return backbone


@torch.no_grad()
def start_head(config: Resolved, method: Method, features: int, classes: list[str]) -> None:
    """Weights of the same name and shape are taken over, and those of a class by its name.

    On a frozen backbone the head is learnt anew in seconds, and so carries no label over from the earlier data."""
    if not (config.model.start_from and config.train.finetune):
        return
    card, stored = read_weights(find_model(config.model.start_from))
    known = {name_key(name): row for row, name in enumerate(card.classes)}
    known |= {name: row for row, name in enumerate(card.classes)}
    earlier = {row: known.get(name, known.get(name_key(name))) for row, name in enumerate(classes)}
    wider: nn.Module = type(method)(features, len(classes) + 1, method.domains, method.settings).head
    for (name, weight), probe in zip(method.head.named_parameters(), wider.parameters(), strict=True):
        found = stored.get(f"head.{name}")
        if found is not None and probe.shape == weight.shape == found.shape:
            weight.copy_(found)
        elif found is not None and len(probe) == len(weight) + 1 and found.shape[1:] == weight.shape[1:]:
            for row, earlier_row in earlier.items():
                if earlier_row is not None:
                    weight[row] = found[earlier_row]


def inherited_labels(config: Resolved) -> Learnt:
    start = config.model.start_from
    return ModelCard.load(find_model(start)).learnt() if start else Learnt()


def allow_for_inherited(inherited: Learnt, roles: Roles, target: str) -> None:
    """Images whose labels the first weights have learnt do not score the run."""
    if target in inherited.domains:
        roles.notes.append(f"model.start_from was trained on {target}, and so has learnt its labels.")
    if known := set(map(bytes.fromhex, inherited.images)):
        scored = roles.scoring[-1]
        learnt = np.array([digest in known for digest in scored.digests()], bool)
        roles.scoring[-1] = scored.with_only_labels({}) if learnt.all() else scored.select(~learnt)
        if learnt.any():
            roles.notes.append(
                f"Images whose labels model.start_from has learnt, and are not scored: {learnt.sum():,}."
            )


@torch.no_grad()
def taught_labels(frozen_model: Path, target: ImageSet) -> np.ndarray:
    """For each of the target's training images: the user's label, or else the frozen model's if it is sure, or -1."""
    card, _, method = read_model(frozen_model)
    labels = target.labels.copy()
    if remembered := method.remembered():
        confidence, answers = probabilities(method.predictor(), remembered[1].float()).max(1)
        for label in range(len(card.classes)):
            rows = (answers == label).nonzero()[:, 0]
            labels[rows[confidence[rows].topk(round(TAUGHT_SHARE * len(rows))).indices].numpy()] = label
    return np.where(target.labels >= 0, target.labels, labels)
