import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ltc_scale import cli
from ltc_scale.config.loading import load_config
from ltc_scale.data.manifest import Manifest
from ltc_scale.data.task import as_domains, open_task
from ltc_scale.errors import UserError
from ltc_scale.text import distinct_name, join_names, split_names


@pytest.mark.parametrize("sources", ["Paris, France,Paris", '"Paris, France",Paris', "[Paris, Paris,France]"])
def test_typed_names_find_domains_with_commas_and_accents(sources, shards, tmp_path):
    manifest, domains = Manifest.load(shards), ["Paris", "Paris, France", "caf\xe9"]
    splits = dict(zip(domains, manifest.splits.values(), strict=True))
    manifest.model_copy(update={"domains": domains, "splits": splits}).save(shutil.copytree(shards, tmp_path / "s"))
    data = load_config(None, ["data.target=cafe\u0301", f"data.sources={sources}"]).data
    assert open_task(tmp_path / "s", data.target, data.sources).domains == domains


def test_domains_that_exist_are_not_joined_into_another():
    assert as_domains(["a", "b"], ["a", "b", "a,b"]) == ["a", "b"]


@given(st.lists(st.text('ab, "', max_size=4).map("x{}y".format), min_size=1, unique=True))
def test_names_survive_a_command_line_and_get_a_folder_each(names):
    assert split_names(join_names(names)) == names
    assert len({distinct_name(name, names) for name in names}) == len(names)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("gradient_accumulation_steps", "train.accumulate"),
        ("train.gradient_checkpointing", "train.recompute"),
        ("zero_optimization.stage", "train.zero"),
        ("report_to", "monitoring.trackers"),
        ("optimizer.params.lr", "train.learning_rate"),
    ],
)
def test_another_tools_key_is_answered_with_ours(theirs, ours, tmp_path, capsys):
    with pytest.raises(UserError, match=f"Here that is '{ours}'"):
        load_config(None, [f"{theirs}=2"])
    (tmp_path / "theirs.json").write_text(f'{{"{theirs}": 2}}')
    with pytest.raises(UserError, match=f"Here that is '{ours}'"):
        load_config(tmp_path / "theirs.json")
    with pytest.raises(SystemExit):
        cli.main(["sweep", f"--{theirs}", "2"])
    assert f"Here that is '{ours}'" in capsys.readouterr().err
