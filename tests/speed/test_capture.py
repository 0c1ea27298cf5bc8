import pytest

from harness.forked_job import ForkedJob
from harness.kills import differences
from ltc_scale.runs.cards import Result
from tests.speed.pretend_graphs import capture_on_cpu


@pytest.mark.parametrize(("world", "parts"), [(1, 1), (2, 7)])
def test_replayed_graphs_with_the_collectives_between_them_give_the_plain_model(tiny, tmp_path, world, parts):
    """Two ranks have three gaps: the statistics, an early bucket of gradients, and the last."""
    for name, prepare in [("plain", None), ("captured", capture_on_cpu)]:
        with ForkedJob(world, ["train", *tiny, "train.steps=6", f"run.dir={tmp_path / name}"], prepare) as job:
            assert job.wait() == [0] * world, job.output
            output = job.output
    assert output.count(f"replaying {parts} parts") == 6 * world
    assert Result.load(tmp_path / "captured").captured and not Result.load(tmp_path / "plain").captured
    assert differences(tmp_path / "captured", tmp_path / "plain") == []
