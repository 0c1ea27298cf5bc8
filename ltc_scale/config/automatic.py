"""What `auto` comes to."""

from typing import Any, cast

from ltc_scale.backbones.names import DIGIT_NETWORKS, DIGIT_SIDE, is_transformer
from ltc_scale.config.schema import Config, Resolved
from ltc_scale.errors import UserError

PRETRAINED_HEAD_RATE = 1e-3


def resolve(config: Config, gpu: bool) -> Resolved:
    """A copy in which the recipe has no `auto` left."""
    config = config.model_copy(deep=True)
    data, model, train = config.data, config.model, config.train

    def choose(settings: object, key: str, value: Any) -> Any:
        if getattr(settings, key) == "auto":
            setattr(settings, key, value)
        return getattr(settings, key)

    backbone = choose(model, "backbone", "resnet50" if gpu else "resnet18")
    digits = backbone in DIGIT_NETWORKS
    pretrained = choose(model, "pretrained", not digits)
    choose(data, "image_size", DIGIT_SIDE if digits else 224 if gpu else 112)
    choose(data, "mirror", not digits)
    choose(train, "max_steps", None if train.epochs != "auto" else 50_000 if gpu else 2000)
    choose(train, "epochs", 20.0 if gpu else 5.0)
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
