import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from ltc_scale.data.task import damaged, open_task
from ltc_scale.distributed import staging
from ltc_scale.distributed.staging import discard_damaged_copy, stage
from ltc_scale.errors import UserError


@pytest.fixture
def task(shards, tmp_path):
    return open_task(shutil.copytree(shards, tmp_path / "shared"), "red", ["blue"])


def test_the_ranks_of_a_node_make_one_copy_of_the_domains_in_use(task, tmp_path, capsys):
    with ThreadPoolExecutor(4) as ranks:
        (folder,) = {staged.folder for staged in ranks.map(lambda _: stage(task, tmp_path / "local"), range(4))}
    assert capsys.readouterr().out.count("Staging") == 1
    assert folder.parent == tmp_path / "local" and folder.stat().st_mode & 0o777 == 0o700
    wanted = {file.name: file.read_bytes() for name in ("blue", "red") for file in task.folder.glob(f"*-{name}-*")}
    assert wanted and wanted == {file.name: file.read_bytes() for file in folder.glob("[!.]*")}


def test_a_copy_that_was_cut_short_is_completed(task, tmp_path):
    tar = next(stage(task, tmp_path).folder.glob("*.tar"))
    tar.write_bytes(b"")
    stage(task, tmp_path)
    assert tar.read_bytes() == (task.folder / tar.name).read_bytes()


def test_without_room_the_shards_are_read_in_place(task, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(staging, "SPARE_BYTES", shutil.disk_usage(tmp_path).total)
    assert stage(task, tmp_path / "local") == task
    assert "could not be staged" in capsys.readouterr().err
    assert not list((tmp_path / "local").rglob("*.tar"))


def test_a_changed_shard_is_named_and_not_copied(task, tmp_path):
    tar = next(task.folder.glob("*-red-*.tar"))
    tar.write_bytes(bytes(tar.stat().st_size))
    with pytest.raises(UserError, match=tar.name):
        stage(task, tmp_path / "local")
    assert not list((tmp_path / "local").rglob(tar.name))


def test_a_damaged_copy_is_discarded_and_an_original_never(task, tmp_path):
    copy, original = (next(folder.glob("*.tar")) for folder in (stage(task, tmp_path).folder, task.folder))
    assert "copies it afresh" in str(discard_damaged_copy(damaged(copy, "is changed"), task, tmp_path))
    discard_damaged_copy(damaged(original, "is changed"), task, tmp_path)
    assert original.exists() and not copy.exists()
