"""What a model keeps of the target, for a new image to listen to."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ltc_scale.method.batch import Features
from ltc_scale.method.interface import MOST_REMEMBERED

KEPT_CLASSES = 8
SAME_IMAGE = 0.98
"""The cosine above which two features show one image: another decoder, size or precision moves them less."""


class TargetMemory(nn.Module):
    features: Tensor
    """[M, d], as the backbone gave them."""
    digests: Tensor
    """[M, 16], of the images' stored bytes."""
    classes: Tensor
    log_chances: Tensor
    """[M, KEPT_CLASSES], each image's answer for its likeliest `classes`."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("features", torch.zeros(0, features, dtype=torch.half))
        self.register_buffer("digests", torch.zeros(0, 16, dtype=torch.uint8))
        self.register_buffer("classes", torch.zeros(0, 0, dtype=torch.long))
        self.register_buffer("log_chances", torch.zeros(0, 0))
        self.register_load_state_dict_pre_hook(partial(take_stored_sizes, tuple(dict(self.named_buffers()))))

    def keep(self, target: Features, log_chances: Tensor) -> None:
        """Shards are shuffled, so the first images are a fair sample."""
        self.features, self.digests = (tensor[:MOST_REMEMBERED].clone() for tensor in (target.values, target.digests))
        self.log_chances, self.classes = log_chances[:MOST_REMEMBERED].topk(min(KEPT_CLASSES, log_chances.shape[1]))

    def answers(self, rows: Tensor, classes: int) -> Tensor:
        """[..., K] for rows [...]. The classes that were not kept share what is left."""
        kept = self.log_chances[rows].exp()
        rest = (1 - kept.sum(-1, keepdim=True)).clamp(min=0) / max(1, classes - KEPT_CLASSES)
        return (rest + kept.new_zeros(classes)).scatter(-1, self.classes[rows], kept)


def take_stored_sizes(
    names: Sequence[str], module: nn.Module, stored: dict[str, Tensor], prefix: str, *_: object
) -> None:
    for name in names:
        buffer = module.get_buffer(name)
        setattr(module, name, buffer.new_empty(stored.get(prefix + name, buffer).shape))
