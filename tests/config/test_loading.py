import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ltc_scale.cli import main
from ltc_scale.config.automatic import resolve
from ltc_scale.config.loading import KEYS, flat_values, load_config, preset_names
from ltc_scale.data.sharding.build import build_shards
from ltc_scale.errors import UserError


def refusal(capsys, *words):
    assert main(["train", *map(str, words)]) == 1
    message = capsys.readouterr().err
    assert message.count("Error:") == 1
    return message


@pytest.mark.parametrize("preset", preset_names())
@pytest.mark.parametrize("gpu", [False, True])
def test_every_preset_loads(preset, gpu):
    config = resolve(load_config(preset), gpu)
    assert config.data.target in str(config.run.dir) and "seed0" in str(config.run.dir)
    assert config.data.mirror == (not config.model.backbone.startswith("digits"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_gives_the_same_settings(tmp_path, encoding):
    text = json.dumps({"data": {"target": "Übung"}, "train": {"steps": 7}}, indent=2, ensure_ascii=False)
    (tmp_path / "a.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert dict(load_config(tmp_path / "a.json")) == dict(load_config(None, ["data.target=Übung", "train.steps=7"]))


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("data.target=2024", "2024"),
        ("data.target=a=b c", "a=b c"),
        ("train.learning_rate=1e-4", 1e-4),
        ("method.graph=False", False),
        ("method.sigma=.5", 0.5),
        ("method.neighbours=3", 3),
        ("model.pretrained=false", False),
        ("model.pretrained=w.pt", "w.pt"),
        ("data.sources=[a, b]", ["a", "b"]),
        ("monitoring.port=null", None),
        ("run.dir=~/x", str(Path.home() / "x")),
    ],
)
def test_an_override_is_read_by_the_type_of_its_key(override, value):
    assert flat_values(load_config("pacs_r18", [override]))[override.partition("=")[0]] == value


@given(
    key=st.sampled_from(sorted(KEYS)), text=st.text(max_size=8) | st.sampled_from(["nan", "-1", "1e999", "~x", "\0"])
)
def test_any_override_loads_or_is_refused_by_name(key, text):
    try:
        assert key in flat_values(load_config(None, [f"{key}={text}"]))
    except UserError as error:
        assert key in str(error)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"train": {"stepz": 1}}', "Did you mean 'train.steps'?"),
        ('{"data": {"steps": 1}}', "Did you mean 'train.steps'?"),
        ('{"trian": {}}', "Did you mean 'train'?"),
        ('{"train": {"steps": "ten"}}', 'train.steps cannot be "ten". It must be a valid integer'),
        ('{"train": {"steps": true}}', "train.steps cannot be true"),
        ('{"train": {"epochs": NaN}}', "train.epochs cannot be NaN"),
        ('{"train": {"steps": 1,\n}}', "line 2"),
        ('{"train": {"steps": 1, "steps": 2}}', "gives 'steps' twice"),
        ('{"train": 3}', "'train' must hold settings"),
        ("[]", "must hold sections"),
        ("", "not valid JSON"),
        pytest.param("[" * 10**5, "nested too deeply", id="deep"),
        pytest.param('{"data": {"sources": ' + "[" * 500 + "]" * 500 + "}}", "nested too deeply", id="deep value"),
    ],
)
def test_a_bad_file_gets_one_message(tmp_path, capsys, content, expected):
    (tmp_path / "bad.json").write_text(content)
    assert expected in refusal(capsys, "--config", tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.target=rde", "Did you mean 'red'?"),
        ("data.sources=red", "is the target"),
        ("data.shards=nowhere", "ltc-scale shard IMAGES nowhere"),
        ("train.batch_per_domain=1", "greater than or equal to 2"),
        ("method.name=lct", "'source_only'"),
        ("data.image_size=64", "takes images of 32 px"),
        ("steps", "section.key=value"),
    ],
)
def test_a_bad_setting_gets_one_message_and_leaves_nothing(tiny, tmp_path, capsys, override, expected):
    assert expected in refusal(capsys, *tiny, override, f"run.dir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


def test_one_domain_is_too_few(tmp_path, capsys):
    for label in "ab":
        (tmp_path / "images/only/train" / label).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / "images/only/train" / label / "1.png")
    build_shards(tmp_path / "images", tmp_path / "shards", workers=1, quiet=True)
    assert "at least two domains" in refusal(capsys, f"data.shards={tmp_path / 'shards'}", "data.target=only")


def test_without_shards_the_domainnet_command_says_how_to_build_them_before_importing_torch(tmp_path):
    script = "import sys; from ltc_scale.cli import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    words = [sys.executable, "-c", script, "train", "--config", "configs/domainnet_r101.json"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "1 False\n"
    assert "ltc-scale shard domainnet data/domainnet" in done.stderr


def test_no_two_presets_share_a_run_folder():
    assert len({load_config(preset).run.dir for preset in preset_names()}) == len(preset_names())
