from pathlib import Path

from ltc_scale import cli
from ltc_scale.cli.config import reference
from ltc_scale.config.loading import KEYS, preset_names


def test_the_page_is_what_the_command_prints(capsys):
    assert cli.main(["config"]) == 0
    page = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    assert page == capsys.readouterr().out, "Run: ltc-scale config > docs/configuration.md"


def test_every_key_and_preset_is_listed():
    text = reference()
    assert all(f"\n| `{key}`" in text for key in KEYS)
    assert all(f"\n- `{name}`\n" in text for name in preset_names())
    assert "| `data.image_size` | `auto` or integer ≥ 16 and ≤ 1024 | `auto` | The side" in text


def test_every_key_has_a_meaning():
    assert [key for key, field in KEYS.items() if not field.description] == []
