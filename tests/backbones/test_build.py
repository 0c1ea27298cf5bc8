import pytest
import safetensors.torch
import torch
import torchvision

from ltc_scale.backbones.build import build_backbone
from ltc_scale.backbones.domain_norm import measuring, split_batch_norm, use_domain
from ltc_scale.errors import UserError


@pytest.mark.parametrize(
    ("name", "side", "features"),
    [("digits", 32, 2048), ("alexnet", 64, 4096), ("resnet18", 32, 512), ("dinov2_small", 28, 384)],
)
def test_backbones_by_name(name, side, features):
    assert build_backbone(name, side).features == features


def test_a_timm_model_brings_its_own_normalisation():
    assert build_backbone("vit_tiny_patch16_224", 32).mean == (0.5, 0.5, 0.5)
    assert build_backbone("resnet18", 32).mean == (0.485, 0.456, 0.406)


@pytest.mark.parametrize("file", ["weights.pth", "weights.safetensors"])
def test_torchvisions_weights_load_from_a_file(tmp_path, file):
    original = torchvision.models.resnet18().eval()
    (torch.save if file.endswith("pth") else safetensors.torch.save_file)(original.state_dict(), tmp_path / file)
    original.fc = torch.nn.Identity()
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(build_backbone("resnet18", 32, tmp_path / file).network.eval()(images), original(images))


def test_weights_that_cannot_be_had_are_an_error_and_never_a_random_start(tmp_path):
    torch.save({"other.weight": torch.zeros(1)}, tmp_path / "other.pth")
    (tmp_path / "text.pth").write_text("no")
    for file, expected in [("none.pth", "no file"), ("other.pth", "does not hold"), ("text.pth", "does not hold")]:
        with pytest.raises(UserError, match=expected):
            build_backbone("resnet18", 32, tmp_path / file)


def test_a_misspelt_name_is_answered_with_the_right_one():
    with pytest.raises(UserError, match="Did you mean 'resnet101'"):
        build_backbone("resnet-101", 32)


def test_splitting_batch_norm_keeps_a_network_whose_norms_hold_their_activation():
    network, images = build_backbone("test_efficientnet", 32).network.eval(), torch.randn(2, 3, 32, 32)
    before = network(images)
    split_batch_norm(network, [1, 2])
    torch.testing.assert_close(network(images), before)


def test_each_domain_is_evaluated_with_its_own_measured_statistics():
    network = torch.nn.Sequential(torch.nn.BatchNorm1d(3)).eval()
    split_batch_norm(network, [1, 2])
    with measuring(network):
        for offset in (-1, 1):
            network(torch.cat([torch.randn(500, 3) + 10, 3 * torch.randn(1000, 3) - 5]) + offset)
    for domain, one_deviation_up in [(0, 11.0), (-1, -2.0)]:
        use_domain(network, domain)
        torch.testing.assert_close(network(torch.full((1, 3), one_deviation_up)), torch.ones(1, 3), atol=0.15, rtol=0)
