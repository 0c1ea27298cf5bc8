import pytest
import safetensors.torch
import timm
from huggingface_hub import constants

from ltc_scale.backbones.build import build_backbone
from ltc_scale.cli import main


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


def test_the_fetched_file_is_one_that_training_takes_and_never_replaces_another(hub_cache, tmp_path, capsys):
    repository, published = hub_cache / "models--timm--resnet18.tv_in1k", timm.create_model("resnet18")
    (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    safetensors.torch.save_file(published.state_dict(), snapshot / "model.safetensors")

    file = tmp_path / "weights" / "resnet18.safetensors"
    assert main(["weights", "resnet18", str(file.parent)]) == 0
    assert f"model.pretrained={file}" in capsys.readouterr().out
    assert build_backbone("resnet18", 32, file).network.conv1.weight.equal(published.conv1.weight)

    file.write_text("mine")
    assert main(["weights", "resnet18", str(file.parent)]) == 1
    assert file.read_text() == "mine"
    assert main(["weights", "resnet18", str(file.parent), "--overwrite"]) == 0
    assert file.read_bytes() == (snapshot / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("name", "message"),
    [("resnet50", "could not be fetched"), ("digits", "no published weights"), ("resnet5O", "Did you mean")],
)
def test_weights_that_cannot_be_had_are_a_clear_error(tmp_path, capsys, name, message):
    assert main(["weights", name, str(tmp_path / "weights")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "weights").exists()
