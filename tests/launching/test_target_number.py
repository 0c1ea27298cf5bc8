import argparse
from pathlib import Path

import pytest

from ltc_scale.cli.job import _read_arguments
from ltc_scale.errors import UserError


def read(shards, number, *overrides):
    overrides = [f"data.shards={shards}", *overrides]
    return _read_arguments(argparse.Namespace(config=None, overrides=overrides, target_number=number))


def test_each_number_is_a_target_with_a_folder_of_its_own(shards):
    for number, target in enumerate(["blue", "green", "red"]):
        config, task = read(shards, number)
        assert task.target == target and config.run.dir == Path(f"runs/{shards.name}/{target}-ltc-seed0")
        assert read(shards, number, "run.dir=given")[0].run.dir == Path("given", target)


@pytest.mark.parametrize(
    ("number", "overrides", "message"), [(3, [], "0 to 2"), (-1, [], "0 to 2"), (0, ["data.target=red"], "Drop one")]
)
def test_a_number_that_names_no_single_target_is_refused(shards, number, overrides, message):
    with pytest.raises(UserError, match=message):
        read(shards, number, *overrides)
