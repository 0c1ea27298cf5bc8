import argparse
import subprocess
import sys

import pytest

from ltc_scale.cli import shard as shard_command
from ltc_scale.data.manifest import Manifest
from ltc_scale.errors import UserError

HELP = """
import argparse, sys
from ltc_scale.cli import shard
parser = argparse.ArgumentParser()
shard.shard_arguments(parser)
print(parser.format_help(), sorted({"PIL", "numpy", "pydantic", "torch", "tqdm"} & set(sys.modules)))
"""


def run(*words):
    parser = argparse.ArgumentParser()
    shard_command.shard_arguments(parser)
    shard_command.shard(parser.parse_args(map(str, words)))


def test_help_names_the_recipes_and_imports_nothing_heavy():
    printed = subprocess.run([sys.executable, "-c", HELP], capture_output=True, text=True, check=True).stdout
    assert "digits5, domainnet, office31, officehome, pacs" in " ".join(printed.split())
    assert printed.endswith("[]\n")


def test_options_reach_the_shards(put, source, out, capsys):
    put("a/cat/1.png", "b/cat/2.png")
    (source / "a/cat/empty.png").touch()
    run(source, out, "--unlabelled", "b", "--shorter-side", 2, "--max-unreadable", "50%", "--workers", 1, "--quiet")
    manifest = Manifest.load(out)
    assert (manifest.shorter_side, manifest.splits["b"]["train"].labelled) == (2, 0)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("offce31 out", "Did you mean 'office31'"),
        ("office31 out", "--from DIR"),
        ("office31 out --from nowhere", "nowhere does not exist"),
        ("pacs out", r"both a recipe and a folder.*\./pacs"),
        ("photos.zip out", "Unpack it"),
        ("labels.xlsx out", "CSV UTF-8"),
        ("source labels.xlsx", "is a file"),
        ("source out --from pacs", "holds no lists"),
        ("source out --workers 0", "--workers is 0"),
        ("source out --shorter-side 0", "--shorter-side is 0"),
        ("source out --max-unreadable nan", "from 0 to 100"),
    ],
)
def test_a_wrong_command_is_told_what_to_change(words, message, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pacs").mkdir()
    (tmp_path / "photos.zip").touch()
    (tmp_path / "labels.xlsx").touch()
    with pytest.raises(UserError, match=message):
        run(*words.split())
