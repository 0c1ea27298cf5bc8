"""What `auto` comes to."""

from typing import Any, cast

from ltc_scale.backbones.names import DIGIT_NETWORKS, DIGIT_SIDE, is_transformer
from ltc_scale.config.schema import Config, Resolved
from ltc_scale.errors import UserError

PRETRAINED_HEAD_RATE = 1e-3
BACKBONES = {
    (False, False): "dinov2_small",
    (False, True): "dinov2_base",
    (True, False): "resnet18",
    (True, True): "resnet50",
}
"""By whether the run only fine-tunes, and whether it has a GPU."""


def resolve(config: Config, gpu: bool, *, small_images: bool = False) -> Resolved:
    """A copy in which the recipe has no `auto` left. Of a run with several stages, this is the first."""
    config = config.model_copy(deep=True)
    data, model, train = config.data, config.model, config.train

    def choose(settings: object, key: str, value: Any) -> Any:
        if getattr(settings, key) == "auto":
            setattr(settings, key, value)
        return getattr(settings, key)

    finetune = choose(train, "finetune", False)
    backbone = choose(model, "backbone", BACKBONES[finetune, gpu])
    digits = backbone in DIGIT_NETWORKS
    pretrained = choose(model, "pretrained", not digits)
    reduced = not gpu if finetune else small_images
    choose(data, "image_size", DIGIT_SIDE if digits else 112 if reduced else 224)
    choose(data, "mirror", not digits)
    choose(data, "source_images", None if gpu or finetune else 64)
    choose(train, "teaching", 0.0)
    choose(train, "batch_per_domain", 16 if finetune else 128)
    choose(train, "max_steps", None if train.epochs != "auto" else 50_000 if gpu and finetune else 2000)
    choose(train, "epochs", 5.0 if finetune and not gpu else 20.0)
    if train.learning_rate == "auto" and not finetune:
        train.learning_rate = PRETRAINED_HEAD_RATE
    if train.learning_rate == "auto":
        train.learning_rate = 2e-3 if not pretrained else 1e-5 if is_transformer(backbone) else 1e-4
    choose(train, "head_rate_factor", max(1.0, PRETRAINED_HEAD_RATE / train.learning_rate) if pretrained else 1.0)
    refuse_contradictions(config)
    return cast(Resolved, config)


def refuse_contradictions(config: Config) -> None:
    backbone, side = config.model.backbone, config.data.image_size
    if backbone in DIGIT_NETWORKS and config.model.pretrained is True:
        raise UserError(f"'{backbone}' has no published weights. Set model.pretrained to false or to a file.")
    if backbone in DIGIT_NETWORKS and side not in ("auto", DIGIT_SIDE):
        raise UserError(f"'{backbone}' takes images of {DIGIT_SIDE} px, not {side}. Set data.image_size={DIGIT_SIDE}.")
    is_random = config.model.pretrained is False or (config.model.pretrained == "auto" and backbone in DIGIT_NETWORKS)
    if config.model.start_from:
        return
    if is_random and config.train.finetune is not True:
        raise UserError("A frozen backbone needs pretrained weights. Give some, or set train.finetune=true.")
    if is_random and config.train.teaching not in ("auto", 0):
        raise UserError("Only a pretrained backbone has a frozen stage to teach it. Leave train.teaching out.")
