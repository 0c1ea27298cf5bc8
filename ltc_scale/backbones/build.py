"""A backbone from its name, with its weights: the digit networks, AlexNet, or any of timm's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from torch import Tensor, nn
from torchvision.models import AlexNet_Weights, alexnet

from ltc_scale.backbones.digits import papers_network, small_network
from ltc_scale.backbones.names import DIGIT_NETWORKS, TIMM_NAMES
from ltc_scale.backbones.weights import load_weights, refuse_unless_weights_file, timm_model_from_file
from ltc_scale.errors import UserError, suggest
from ltc_scale.storage import write_whole

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Backbone(NamedTuple):
    network: nn.Module
    features: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """Of each colour, on a scale from 0 to 1: the normalisation that the network expects."""


def trained_part(backbone: Backbone, frozen: bool, features_suffice: bool) -> nn.Module:
    """All of the network or, on a frozen one, a layer for a method that adapts by changing the features."""
    if not frozen:
        return backbone.network
    width = backbone.features
    return (
        nn.Identity()
        if features_suffice
        else nn.Sequential(nn.Linear(width, width, bias=False), nn.BatchNorm1d(width), nn.ReLU())
    )


def build_backbone(name: str, image_size: int, pretrained: bool | Path = False) -> Backbone:
    """Weights that cannot be had are an error, never a random start."""
    if isinstance(pretrained, Path):
        refuse_unless_weights_file(name, pretrained)
    if name not in (*DIGIT_NETWORKS, "alexnet"):
        check_timm_name(name)
    try:
        network, mean, std = _build(name, image_size, pretrained)
    except Exception as error:  # Downloads and loaders raise many types.
        if not pretrained or isinstance(error, UserError):
            raise
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        if isinstance(pretrained, Path):
            raise UserError(f"{pretrained} does not hold weights for {name} ({reason}). Give the right file.") from None
        raise UserError(
            f"The pretrained weights of {name} could not be fetched ({reason}). Fetch them on a machine with a network "
            "and give model.pretrained=FILE, or train from a random start with model.pretrained=false."
        ) from None
    return Backbone(network, _feature_count(name, network, image_size), mean, std)


def _build(name: str, image_size: int, pretrained: bool | Path) -> tuple[nn.Module, tuple, tuple]:
    if name in DIGIT_NETWORKS:
        network = papers_network() if name == "digits" else small_network()
        if isinstance(pretrained, Path):
            load_weights(name, network, pretrained)
        return network, (0.5,) * 3, (0.5,) * 3
    if name == "alexnet":
        network = alexnet(weights="IMAGENET1K_V1" if pretrained is True else None)
        del network.classifier[-1]
        if isinstance(pretrained, Path):
            load_weights(name, network, pretrained)
        return network, IMAGENET_MEAN, IMAGENET_STD

    name = TIMM_NAMES.get(name, name)
    options: dict = {"num_classes": 0}
    if (published := timm.models.get_pretrained_cfg(name)) and published.fixed_input_size:
        options["img_size"] = image_size
    with torch.random.fork_rng(devices=[], enabled=bool(pretrained)):
        fresh = timm.create_model(name, **options)
    if isinstance(pretrained, Path):
        model = timm_model_from_file(name, fresh, pretrained, options)
    else:
        model = timm.create_model(name, pretrained=True, **options) if pretrained else fresh
    # timm passes over layers that a download lacks. They keep the values that the same seed gave the fresh model.
    for (layer, weight), start in zip(model.named_parameters(), fresh.parameters(), strict=True):
        if pretrained is True and weight.min() < weight.max() and torch.equal(weight, start):
            raise ValueError(f"it lacks {layer}")
    settings = timm.data.resolve_model_data_config(model)
    return model, tuple(settings["mean"]), tuple(settings["std"])


def refuse_partial_patches(backbone: Backbone, side: int) -> None:
    """A transformer would drop the image's edge without a word."""
    embedding = getattr(backbone.network, "patch_embed", None)
    if isinstance(embedding, timm.layers.PatchEmbed) and side % (patch := embedding.patch_size[0]):
        sizes = f"{side - side % patch} or {side - side % patch + patch}"
        raise UserError(
            f"This backbone reads patches of {patch} px, and would drop the edge of {side} px. Set data.image_size to "
            f"{sizes}."
        )


def check_timm_name(name: str) -> None:
    if name not in TIMM_NAMES and not (timm.is_model(name) if "." not in name else name in timm.list_pretrained()):
        known = [*DIGIT_NETWORKS, "alexnet", *TIMM_NAMES]
        hint = suggest(name, [*known, *timm.list_models(), *timm.list_pretrained()])
        remedy = hint if hint.startswith("Did") else f"Choose from {', '.join(known)}, or give any name of timm's."
        raise UserError(f"model.backbone: there is no backbone '{name}'. {remedy}")


def has_attention(name: str) -> bool:
    """Seen from the operators that it calls, on the meta device."""
    check_timm_name(name)
    network, called = timm.create_model(name, num_classes=0).to("meta").eval(), set()

    class Calls(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
            called.add(function)
            return function(*args, **(kwargs or {}))

    with Calls():
        network(torch.zeros(1, *timm.data.resolve_model_data_config(network)["input_size"], device="meta"))
    return not called.isdisjoint({F.scaled_dot_product_attention, F.softmax, Tensor.softmax, torch.softmax})


def _feature_count(name: str, network: nn.Module, image_size: int) -> int:
    try:
        with torch.no_grad():
            features = network.eval()(torch.zeros(1, 3, image_size, image_size))
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"{name} does not take images of {image_size} px ({error}). Change data.image_size.") from None
    network.train()
    return features.shape[1]


def fetch_weights(name: str, folder: Path, overwrite: bool = False) -> Path:
    """These are the weights that `model.pretrained=true` would download."""
    repository = None if name == "alexnet" else _repository(name)
    try:
        source = Path(hf_hub_download(repository, "model.safetensors")) if repository else _fetch_alexnet()
    except Exception as error:  # Downloads raise many types.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"The weights of {name} could not be fetched ({reason}). Check the network.") from None
    path, content = folder / f"{name}{source.suffix}", source.read_bytes()
    if path.exists() and not overwrite and path.read_bytes() != content:
        raise UserError(f"{path} exists and holds other weights. Move it, give another folder, or add --overwrite.")
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(path, content)
    return path


def _repository(name: str) -> str:
    if name not in DIGIT_NETWORKS:
        check_timm_name(name)
        published = timm.models.get_pretrained_cfg(TIMM_NAMES.get(name, name))
        if published and published.hf_hub_id:
            return published.hf_hub_id
    raise UserError(f"'{name}' has no published weights. Train it with model.pretrained=false.")


def _fetch_alexnet() -> Path:
    weights = AlexNet_Weights.IMAGENET1K_V1
    weights.get_state_dict(check_hash=True)
    return Path(torch.hub.get_dir(), "checkpoints", Path(weights.url).name)
