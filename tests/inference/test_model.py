import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

import ltc_scale
from ltc_scale import UserError, load_model
from ltc_scale.backbones.domain_norm import norm_layers, use_domain
from ltc_scale.method.ltc.head import LtCHead
from ltc_scale.runs.model import read_model


@pytest.fixture(scope="module")
def model(finished_run):
    return load_model(finished_run, device="cpu")


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


@pytest.mark.parametrize(
    ("backbone", "all_folded"), [("digits_small", True), ("resnet18", True), ("test_efficientnet", False)]
)
@pytest.mark.parametrize("domain", ["green", None])
def test_the_loaded_model_computes_what_the_stored_one_does(untrained, backbone, all_folded, domain):
    folder, pixels = untrained(backbone), torch.rand(5, 3, 32, 32)
    card, network, method = read_model(folder)
    use_domain(network, card.domains.index(domain or "red"))
    features = network((pixels - torch.tensor(card.mean)[:, None, None]) / torch.tensor(card.std)[:, None, None])
    loaded = load_model(folder, device="cpu", domain=domain)
    torch.testing.assert_close(loaded.classifier.features(pixels), features, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(loaded.probabilities(pixels), method.head(features).softmax(1), atol=1e-4, rtol=0)
    assert (not norm_layers(loaded.classifier)) == all_folded


@given(width=st.integers(1, 150), height=st.integers(1, 150))
def test_an_image_gets_one_answer_in_every_form(model, width, height):
    image = noise(width, height)
    tensor = torch.from_numpy(np.array(image)).permute(2, 0, 1)
    answers = model.probabilities([image, tensor, tensor.double() / 255])
    torch.testing.assert_close(answers[0], answers[1], atol=0.03, rtol=0)  # Pillow rounds what it resizes.
    torch.testing.assert_close(answers[1], answers[2])


def test_an_answer_does_not_depend_on_its_batch(model, photos, monkeypatch):
    files = sorted(photos.glob("*/*.png"))
    alone = torch.cat([model.probabilities(str(file)) for file in files])
    monkeypatch.setattr(model, "batch_size", 5)
    torch.testing.assert_close(model.probabilities(iter(files)), alone)
    assert [label for label, _ in model.predict(files)] == [model.classes[number] for number in alone.argmax(1)]
    assert model.predict([]) == [] and model.probabilities([]).shape == (0, 4)


def test_pillow_images_and_files_are_cleaned(model, tmp_path):
    upright, exif = noise(40, 30), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    with Image.open(tmp_path / "turned.png") as turned:
        awkward = model.probabilities([tmp_path / "turned.png", turned, Image.new("RGBA", (9, 9))])
    torch.testing.assert_close(awkward, model.probabilities([upright, upright, Image.new("RGB", (9, 9), "white")]))


def test_prediction_does_not_consult_the_prototypes_again(model, monkeypatch):
    monkeypatch.setattr(LtCHead, "knowledge", lambda _: pytest.fail("computed again"))
    assert len(model.predict(torch.rand(3, 3, 8, 8))) == 3


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.rand(32, 32, 3), r"\[3, H, W\]"),
        (torch.full((3, 8, 8), -2.0), "Do not normalise"),
        (torch.full((3, 8, 8), torch.nan), "from 0 to 1"),
        (torch.ones(3, 8, 8, dtype=torch.long), "uint8"),
        (np.zeros((8, 8, 3)), "not ndarray"),
        (None, "not NoneType"),
        ("nowhere.png", "nowhere.png cannot be read"),
    ],
)
def test_bad_images_are_refused(model, images, message):
    with pytest.raises(UserError, match=message):
        model.predict(images)


def test_bad_folders_domains_and_devices_are_refused(finished_run, tmp_path):
    with pytest.raises(UserError, match="no model in"):
        load_model(tmp_path)
    (tmp_path / "run.json").touch()
    with pytest.raises(UserError, match="no model yet"):
        load_model(tmp_path)
    with pytest.raises(UserError, match="Did you mean 'green'"):
        load_model(finished_run / "model", domain="gren")
    with pytest.raises(UserError, match="no device 'cuda:99'"):
        load_model(finished_run, device="cuda:99")


def test_the_package_is_light_and_prediction_needs_no_training_library(finished_run, photos):
    program = (
        "import sys, ltc_scale; assert 'torch' not in sys.modules; "
        "ltc_scale.load_model(sys.argv[1]).predict(sys.argv[2])"
        "; assert not {'deepspeed', 'nvidia.dali', 'accelerate'} & sys.modules.keys()"
    )
    assert subprocess.call([sys.executable, "-c", program, finished_run, next(photos.glob("*/*"))]) == 0
    assert "load_model" in dir(ltc_scale) and not hasattr(ltc_scale, "load")


@pytest.mark.gpu
def test_a_gpu_gives_the_answers_of_a_cpu(model, finished_run, photos):
    images = [*photos.glob("*/*.png"), torch.rand(3, 50, 50), torch.rand(3, 50, 50).cuda()]
    on_gpu = load_model(finished_run)
    assert on_gpu.device.type == "cuda"
    torch.testing.assert_close(on_gpu.probabilities(images), model.probabilities(images), atol=0.05, rtol=0)


def test_a_deep_image_is_read_with_the_models_range(finished_run, tmp_path):
    grey = np.random.default_rng(0).integers(0, 15, (32, 32))
    Image.fromarray(np.uint16(grey * 16)).save(deep := tmp_path / "deep.png")
    model = ltc_scale.load_model(finished_run, device="cpu")
    model.ranges = {"integer": (0, 4095)}
    expected = model.probabilities([Image.fromarray(np.uint8(grey))] * 2)
    torch.testing.assert_close(model.probabilities([deep, Image.open(deep)]), expected)
