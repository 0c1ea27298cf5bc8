"""What is known of a backbone from its name alone, without importing torch."""

DIGIT_NETWORKS = ("digits", "digits_small")
DIGIT_SIDE = 32

TIMM_NAMES = {
    "resnet18": "resnet18.tv_in1k",
    "resnet50": "resnet50.tv_in1k",
    "resnet101": "resnet101.tv_in1k",
    "dinov2_small": "vit_small_patch14_dinov2.lvd142m",
    "dinov2_base": "vit_base_patch14_dinov2.lvd142m",
}
"""The ResNets take torchvision's first weights, as the paper did; timm's own defaults are later ones."""


def is_transformer(name: str) -> bool:
    """Whether it has attention. Only a name that is not one of ours costs an import of timm."""
    if name.partition(".")[0] in (*DIGIT_NETWORKS, "alexnet", *TIMM_NAMES):
        return name in ("dinov2_small", "dinov2_base")
    from ltc_scale.backbones.build import has_attention

    return has_attention(name)
