"""The model folder: safetensors and JSON, all that prediction needs."""

import hashlib
from pathlib import Path
from typing import Any, ClassVar

import safetensors.torch
from pydantic import BaseModel, ValidationError
from torch import Tensor, nn

from ltc_scale.backbones.build import build_backbone, trained_part
from ltc_scale.backbones.domain_norm import split_batch_norm
from ltc_scale.errors import UserError
from ltc_scale.images import PixelRanges
from ltc_scale.method.interface import Method
from ltc_scale.method.settings import BUILT_IN, AnyMethodSettings, CommonSettings, method_class, typed_settings
from ltc_scale.storage import DamagedError, Document, write_whole

WEIGHTS = "weights.safetensors"


class Learnt(BaseModel):
    """The labels that a backbone's weights were trained on."""

    domains: list[str] = []
    images: list[str] = []
    """The digests of single target images."""


class ModelCard(Document):
    FILE: ClassVar[str] = "model.json"
    KIND: ClassVar[str] = "model"

    format_version: int = 2
    classes: list[str]
    domains: list[str]
    """In the graph's order: the target is last."""
    backbone: str
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    shorter_side: int
    """The cap on the size of the stored images that the model was trained and scored on."""
    norm_shares: list[int]
    """One entry for each set of BatchNorm statistics: a set for each domain, or one for all."""
    method: AnyMethodSettings
    pixel_ranges: dict[str, PixelRanges] = {}  # noqa: RUF012
    """By domain, the values of deep images that its shards stored as black and white."""
    frozen: bool = False
    """Whether the backbone was left as it came, and the method learnt on its features."""
    labelled: list[str] = []  # noqa: RUF012
    """The digests of the target images whose labels it was given, which must not score it."""
    inherited: Learnt = Learnt()
    """From the model that its run started from."""
    weights_sha256: str = ""

    @classmethod
    def migrated(cls, content: dict[str, Any]) -> dict[str, Any]:
        if content["format_version"] == 1:
            content["method"]["target_graph"] = False
        return content

    def learnt(self) -> Learnt:
        if self.frozen:
            return self.inherited
        knows_target = self.method.name in BUILT_IN and method_class(self.method.name).uses_target_labels
        own = self.domains if knows_target else self.domains[:-1]
        return Learnt(domains=sorted({*own, *self.inherited.domains}), images=self.labelled)


def frozen_network(backbone: nn.Module, trained: nn.Module) -> nn.Module:
    """A frozen backbone keeps the one set of BatchNorm statistics that it came with."""
    split_batch_norm(backbone, [1])
    return nn.Sequential(backbone, trained)


def save_model(folder: Path, card: ModelCard, backbone: nn.Module, head: nn.Module) -> None:
    """The card is written last and names the weights by checksum, so a half-written folder never loads."""
    state = nn.ModuleDict({"backbone": backbone, "head": head}).state_dict()
    content = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in state.items()})
    folder.mkdir(exist_ok=True)
    write_whole(folder / WEIGHTS, content)
    card.model_copy(update={"weights_sha256": hashlib.sha256(content).hexdigest()}).save(folder)


def read_model(folder: Path, own_class: type[Method] | None = None) -> tuple[ModelCard, nn.Module, Method]:
    """The card, the backbone and the method: on the CPU, ready to evaluate with the target's BatchNorm statistics.

    `own_class` stands for an outside method, whatever name the card has for it.
    """
    card = ModelCard.load(folder)
    outside = card.method.name not in BUILT_IN
    kind = own_class if outside and own_class else method_class(card.method.name)
    if outside:
        card.method = _settings_for(kind, card)
    kind = kind.on_frozen_features() if card.frozen else kind
    backbone = build_backbone(card.backbone, card.image_size)
    network = trained_part(backbone, card.frozen, kind.trains_on_features)
    split_batch_norm(network, card.norm_shares)
    network = frozen_network(backbone.network, network) if card.frozen else network
    method = kind(backbone.features, len(card.classes), len(card.domains), card.method)
    parts = nn.ModuleDict({"backbone": network, "head": method.head})
    try:
        parts.load_state_dict(_weights(folder / WEIGHTS, card.weights_sha256))
    except RuntimeError as error:
        if not outside:
            raise
        raise _changed_method(card, "weights", str(error).splitlines()[-1].strip(" \t.")) from None
    parts.eval().requires_grad_(False)
    return card, network, method


def _settings_for(kind: type[Method], card: ModelCard) -> CommonSettings:
    try:
        return typed_settings(kind, card.method.model_dump(mode="json"))
    except ValidationError as error:
        problem = error.errors()[0]
        raise _changed_method(card, "settings", ": ".join(map(str, [*problem["loc"], problem["msg"]]))) from None


def _changed_method(card: ModelCard, part: str, reason: str) -> UserError:
    return UserError(
        f"The model's {part} do not fit the code given for {card.method.name} ({reason}). Use the code that trained it."
    )


def read_weights(folder: Path) -> tuple[ModelCard, dict[str, Tensor]]:
    """Without the method's code."""
    card = ModelCard.load(folder)
    return card, _weights(folder / WEIGHTS, card.weights_sha256)


def _weights(path: Path, sha256: str) -> dict[str, Tensor]:
    if not path.is_file() or hashlib.sha256(content := path.read_bytes()).hexdigest() != sha256:
        raise DamagedError(f"{path} is missing, cut off or changed. Copy the model folder again.")
    return safetensors.torch.load(content)
