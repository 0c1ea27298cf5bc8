import shutil
import time
from functools import partial

import pytest
import torch

from harness.kills import differences
from ltc_scale.config.schema import TrainSettings
from ltc_scale.data.manifest import Manifest
from ltc_scale.data.reader import open_split
from ltc_scale.errors import UserError
from ltc_scale.runs.cards import Result
from ltc_scale.runs.checkpoints import TENSORS, CheckpointCard, Checkpoints, Cursor, restore
from tests.faults import injected
from tests.launching.gate import wait_until


def flip_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def contents(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and not path.name.startswith(".lock")
    }


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(train, interrupted, unbroken):
    flip_byte(interrupted / "checkpoints/step-000000010" / TENSORS, -5)
    with (interrupted / "metrics.jsonl").open("a") as history:
        history.write('{"step": 12, "prog')
    assert "step-000000010 is damaged; resuming from step-000000008" in train(interrupted)
    assert Result.load(interrupted).resumed_from == 8
    assert differences(interrupted, unbroken) == []


DAMAGE = {
    "tensors cut off": lambda path: (path / TENSORS).write_bytes((path / TENSORS).read_bytes()[:-1]),
    "tensors missing": lambda path: (path / TENSORS).unlink(),
    "card empty": lambda path: (path / CheckpointCard.FILE).write_text(""),
    "card changed": lambda path: CheckpointCard.load(path).model_copy(update={"cursor": Cursor(step=7)}).save(path),
}


@pytest.fixture
def two_checkpoints(tmp_path):
    checkpoints, weights = Checkpoints(tmp_path, TrainSettings()), torch.zeros(3)
    for step in (1, 2):
        checkpoints.save(CheckpointCard(cursor=Cursor(step=step)), {"weights": weights.fill_(step)})
        weights.fill_(-1)  # Training goes on while the thread writes.
    checkpoints.wait()
    return checkpoints


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_is_found_and_never_leads_to_a_silent_new_start(two_checkpoints, damage):
    damage(two_checkpoints.newest_whole())
    older, weights = two_checkpoints.newest_whole(), torch.zeros(3)
    assert restore(older, {"weights": weights}).cursor.step == 1
    assert weights.tolist() == [1, 1, 1]
    damage(older)
    with pytest.raises(UserError, match="Every checkpoint"):
        two_checkpoints.newest_whole()


def test_a_checkpoint_of_another_shape_is_refused(two_checkpoints):
    with pytest.raises(UserError, match="no weights of this model's shape"):
        restore(two_checkpoints.newest_whole(), {"weights": torch.zeros(2, 3)})


def test_checkpoints_go_by_the_clock_by_default(train, tmp_path):
    train(tmp_path, "train.checkpoint_every=null", "train.checkpoint_minutes=1e-9", "train.evaluations=1")
    assert len(list((tmp_path / "checkpoints").iterdir())) == TrainSettings().keep_checkpoints


def test_a_full_disk_is_a_clear_error_and_keeps_the_last_checkpoint(train, interrupted, unbroken):
    kept = contents(interrupted / "checkpoints")
    output = train(interrupted, faults=[partial(injected.refuse_files_over, 100_000, 12)], status=1)
    assert "A checkpoint could not be written" in output
    assert contents(interrupted / "checkpoints") == kept

    room = (interrupted / "metrics.jsonl").read_text().index('{"step":12') + 100
    output = train(interrupted, faults=[partial(injected.refuse_files_over, room, 12)], status=1)
    assert "metrics.jsonl could not be written" in output
    train(interrupted)
    assert differences(interrupted, unbroken) == []


def test_a_changed_shard_is_named_when_read_and_a_cut_off_one_before(train, shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "shards")
    images = open_split(copy, Manifest.load(copy), "green", "train")
    tar = images.tars[0]
    flip_byte(tar, int(images.index["offset"][20]) + 50)
    output = train(tmp_path / "run", f"data.shards={copy}", world=2, status=1)
    assert f"{tar} is cut off or changed at byte" in output
    assert not (tmp_path / "run" / Result.FILE).exists()

    tar.write_bytes(tar.read_bytes()[:-1000])
    assert f"{tar} is cut off" in train(tmp_path / "other", f"data.shards={copy}", status=1)
    assert not (tmp_path / "other").exists()


def test_a_second_job_is_refused_and_the_first_goes_on(start, train, interrupted, unbroken, tmp_path):
    with start(interrupted, faults=[partial(injected.wait_for_file, tmp_path / "go", 14)]) as first:
        while "waiting" not in first.output:
            assert first.ranks[0].is_alive(), first.output
            time.sleep(0.05)
        assert train(interrupted, world=2, status=1).count("Another job is training") == 1
        (tmp_path / "go").touch()
        assert first.wait() == [0]
    assert differences(interrupted, unbroken) == []


def test_without_flock_a_live_job_keeps_its_folder_and_a_killed_one_resumes_on_another_node(
    start, train, interrupted, unbroken, tmp_path
):
    here, there = (partial(injected.on_node_without_flock, name) for name in ("here", "there"))
    with start(interrupted, faults=[here, partial(injected.wait_for_file, tmp_path / "never", 14)]) as first:
        wait_until(lambda: "waiting" in first.output, lambda: first.output, 240)
        assert "Another job is training" in train(interrupted, faults=[there], status=1)
    train(interrupted, f"data.stage={tmp_path / 'local'}", faults=[there])
    assert Result.load(interrupted).resumed_from in (10, 12)
    assert differences(interrupted, unbroken) == [] and list((tmp_path / "local").glob("*/*.tar"))


@pytest.mark.parametrize("change", ["run.seed=1", "data.target=blue", "train.steps=21", "method.name=source_only"])
def test_a_different_run_is_never_overwritten(train, interrupted, change):
    before = contents(interrupted)
    output = train(interrupted, change, status=1)
    assert "holds a different run" in output and f"{change.partition('=')[0]} was" in output
    assert contents(interrupted) == before


def test_other_data_is_a_different_run_and_moved_data_is_not(train, interrupted, make_shards, shards, tmp_path):
    other = make_shards(tmp_path / "other", target_class=lambda number, name: "down")
    assert "the data's checksum was" in train(interrupted, f"data.shards={other}", status=1)
    train(interrupted, f"data.shards={shutil.copytree(shards, tmp_path / 'moved')}", f"data.stage={tmp_path / 'local'}")
    assert Result.load(interrupted).resumed_from == 10


def test_a_folder_of_someone_elses_files_is_refused(train, tmp_path):
    (tmp_path / "result.json").write_text("mine")
    assert "not this run's" in train(tmp_path, status=1)
    assert contents(tmp_path) == {tmp_path / "result.json": b"mine"}


def test_a_finished_run_is_not_trained_again(train, unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    assert "already finished" in train(folder)
    assert differences(folder, unbroken) == []
    assert Result.load(folder) == Result.load(unbroken).model_copy(update={"resumed_from": 20})
