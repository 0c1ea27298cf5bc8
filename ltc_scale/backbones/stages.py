"""Keeping a backbone's first stages as they are, so that the backward pass ends before them."""

from timm.models import group_parameters
from torch import nn

from ltc_scale.errors import UserError


def fix_first_stages(name: str, network: nn.Module, count: int) -> None:
    """Stages are timm's coarse groups of weights."""
    if not count:
        return
    matcher = getattr(network, "group_matcher", None)
    stages = group_parameters(network, matcher(coarse=True), return_values=True) if matcher else {0: []}
    if count >= len(stages):
        raise UserError(
            f"The backbone '{name}' would have nothing left to learn. Set train.fixed_stages to at most "
            f"{len(stages) - 1}, or train.finetune=false."
        )
    for number in sorted(stages)[:count]:
        for weight in stages[number]:
            weight.requires_grad_(False)
