import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ltc_scale import locking
from ltc_scale.data.manifest import Manifest
from ltc_scale.data.sharding import output, splits
from ltc_scale.data.sharding.build import build_shards
from ltc_scale.data.sharding.catalogue import Catalogue
from ltc_scale.data.sharding.files import MemoryFile
from ltc_scale.errors import UserError
from ltc_scale.images.workers import Workers

PATHS = [f"{domain}/{name}/{name}{number}.png" for domain in "ab" for name in ("cat", "dog") for number in range(5)]
KILLED_IN_THIRD_TAR = """
import itertools, os, signal, sys
from ltc_scale.data.sharding import build, splits
splits.TAR_IMAGES = 4
calls, digest = itertools.count(1), splits.SplitWriter._source_digest
def dying(*arguments):
    return os.kill(os.getpid(), signal.SIGKILL) if next(calls) == 3 else digest(*arguments)
splits.SplitWriter._source_digest = dying
build.build_shards(sys.argv[1], sys.argv[2], workers=1, quiet=True)
"""


@pytest.fixture(autouse=True)
def small_tars(monkeypatch, put):
    monkeypatch.setattr(splits, "TAR_IMAGES", 4)
    put(*PATHS)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def tar_identities(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("*.tar")}


def interrupt(shard, monkeypatch, error):
    """Runs until the third tar is being written."""
    write_tar = splits.SplitWriter._write_tar

    def failing(_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(
            splits.SplitWriter,
            "_write_tar",
            lambda self, results, advance: write_tar(self, results, failing if len(self.tars) == 2 else advance),
        )
        shard()


def test_shards_do_not_depend_on_the_workers_or_the_sources_place(shard, source, out, tmp_path):
    shard()
    build_shards(shutil.copytree(source, tmp_path / "moved"), tmp_path / "again", workers=3)
    assert contents(out) == contents(tmp_path / "again")


def test_a_killed_run_looks_unfinished_and_goes_on_to_the_same_shards(shard, source, out, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_THIRD_TAR, source, out], capture_output=True)
    assert killed.returncode == -signal.SIGKILL
    assert not (out / Manifest.FILE).exists()
    kept = sorted(tar_identities(out).items())[:2]
    shard()
    assert sorted(tar_identities(out).items())[:2] == kept
    build_shards(source, tmp_path / "whole")
    assert contents(out) == contents(tmp_path / "whole")


def test_a_source_changed_during_an_interruption_leaves_no_stale_image(shard, source, out, tmp_path, monkeypatch, png):
    with pytest.raises(KeyboardInterrupt):
        interrupt(shard, monkeypatch, KeyboardInterrupt)
    for path in PATHS[:10]:
        (source / path).write_bytes(png(path + "retouched"))
    shard()
    build_shards(source, tmp_path / "whole")
    assert contents(out) == contents(tmp_path / "whole")


def test_a_full_disk_is_a_message_and_the_run_goes_on_afterwards(shard, monkeypatch):
    with pytest.raises(UserError, match=r"No space left.*same command"):
        interrupt(shard, monkeypatch, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    assert set(shard()) == set(PATHS)


def test_the_same_command_leaves_finished_shards_alone_and_mends_damaged_ones(shard, out):
    shard()
    identities, whole = tar_identities(out), contents(out)
    shard()
    assert tar_identities(out) == identities
    (out / "00-a-train-00001.tar").write_bytes(b"cut")
    shard()
    assert contents(out) == whole


@pytest.mark.parametrize("change", ["image", "class name", "domain", "size"])
def test_finished_shards_of_other_data_need_overwrite(change, shard, source, out, put, tmp_path):
    shard()
    (out / "notes.txt").write_text("mine")
    before, options = contents(out), {"shorter_side": 2} if change == "size" else {}
    if change == "image":
        put("b/dog/new.png")
    elif change == "class name":
        (source / "b/dog").rename(source / "b/fox")
    elif change == "domain":
        shutil.rmtree(source / "a")
    with pytest.raises(UserError, match="--overwrite"):
        shard(**options)
    assert contents(out) == before
    shard(overwrite=True, **options)
    build_shards(source, tmp_path / "fresh", **options)
    assert contents(out) == {**contents(tmp_path / "fresh"), "notes.txt": b"mine"}


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json", "journal.json"])
def test_a_folder_that_it_did_not_make_is_never_written_to(name, shard, out):
    out.mkdir()
    (out / name).write_text("{}")
    with pytest.raises(UserError, match="did not make"):
        shard(overwrite=True)
    assert contents(out) == {name: b"{}"}


def test_two_runs_cannot_share_a_folder(shard, out, monkeypatch):
    monkeypatch.setattr(locking, "EXIT_SECONDS", 0)
    with output.claimed(out), pytest.raises(UserError, match="Another `ltc-scale shard`"):
        shard()


def test_without_flock_a_folder_is_sharded_again_and_stays_marked_as_ours(shard, out, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented")))
    shard()
    first = contents(out)
    shard()
    assert contents(out) == first
    assert [name for name in first if name.startswith(".")] == [".ltc-scale-shard.lock"]


def test_unreadable_files_are_listed_and_limited(shard, source, out, capsys):
    (source / "a/cat/empty.jpg").touch()
    (source / "b/dog/cut.png").write_bytes((source / PATHS[0]).read_bytes()[:45])
    with pytest.raises(UserError, match=r"(?s)2 of 22 files.*--max-unreadable 10 .*empty\.jpg: empty file"):
        shard()
    assert not (out / Manifest.FILE).exists()
    assert set(shard(max_unreadable_percent=10)) == set(PATHS)
    assert "b/dog/cut.png: damaged" in capsys.readouterr().out
    assert len((out / "unreadable.txt").read_text().splitlines()) == 2


def test_a_domain_with_no_readable_image_is_an_error_at_any_share(shard, source):
    (source / "c").mkdir()
    (source / "c/empty.jpg").touch()
    with pytest.raises(UserError, match="No train image of 'c'"):
        shard(max_unreadable_percent=100)


def test_a_worker_that_dies_is_a_message():
    workers = Workers(1)
    with pytest.raises(UserError, match="fewer --workers"):
        list(workers.map(os._exit, [1]))
    workers.close()


@pytest.mark.parametrize("path", ["{name}/{number}.png", "{name}/{number}/image.png"])
def test_a_source_sorted_by_class_is_shuffled(path):
    catalogue = Catalogue()
    for number in range(400):
        name = f"class{number // 100}"
        catalogue.add("a", "train", MemoryFile(b"", path.format(name=name, number=number)), name)
    labels = [sample.label for sample in catalogue.plan().samples["a", "train"]]
    assert sum(left != right for left, right in pairwise(labels)) > 250


def test_the_order_does_not_depend_on_labels(shard, out, tmp_path, source, read_back):
    shard()
    (source / "b/cat/cat0.png").rename(source / "b/dog/cat0.png")
    build_shards(source, tmp_path / "relabelled")
    before, after = (
        [image for *_, image in read_back(folder)["b", "train"]] for folder in (out, tmp_path / "relabelled")
    )
    assert before == after


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(["a", "../b", "b c"]), st.sampled_from(["x", "y", None]), st.booleans())))
def test_every_readable_image_is_stored_once_with_its_label(tmp_path_factory, png, read_back, drawn):
    catalogue, expected, out = Catalogue(), set(), tmp_path_factory.mktemp("shards")
    for number, (domain, name, readable) in enumerate([(domain, "x", True) for domain in ("a", "../b", "b c")] + drawn):
        path = f"../{number} .x.png"
        catalogue.add(domain, "train", MemoryFile(png(path) if readable else b"", path), name)
        if readable:
            expected.add((domain, path, name, png(path)))
    build_shards(catalogue, out, max_unreadable_percent=100, workers=1, quiet=True)
    stored = [(domain, *sample) for (domain, _), samples in read_back(out).items() for sample in samples]
    assert len(stored) == len(expected) and set(stored) == expected


def test_the_manuals_example_shards_images_from_memory(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[3] / "docs/data.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(manual.partition("```python")[2].partition("```")[0], {})
    assert Manifest.load(tmp_path / "data/colours").classes == ["blue", "red"]
