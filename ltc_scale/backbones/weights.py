"""Published weights as a file that `model.pretrained` takes."""

from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download
from torchvision.models import AlexNet_Weights

from ltc_scale.backbones.build import check_timm_name
from ltc_scale.backbones.names import DIGIT_NETWORKS, TIMM_NAMES
from ltc_scale.errors import UserError
from ltc_scale.storage import write_whole


def fetch_weights(name: str, folder: Path) -> Path:
    """These are the weights that `model.pretrained=true` would download."""
    repository = None if name == "alexnet" else _repository(name)
    try:
        source = Path(hf_hub_download(repository, "model.safetensors")) if repository else _fetch_alexnet()
    except Exception as error:  # Downloads raise many types.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"The weights of {name} could not be fetched ({reason}). Check the network.") from None
    path, content = folder / f"{name}{source.suffix}", source.read_bytes()
    if path.exists() and path.read_bytes() != content:
        raise UserError(f"{path} exists and holds other weights. Move it away, or give another folder.")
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
