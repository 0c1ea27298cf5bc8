import errno
import fcntl
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from ltc_scale import locking
from ltc_scale.errors import UserError
from ltc_scale.locking import FolderLock

HOLDER = """
import pathlib, socket, sys
from ltc_scale import locking
socket.gethostname = lambda: "another-node"
locking.LEASE_SECONDS, locking.RENEWAL_SECONDS = 1, 0.05
with locking.FolderLock(pathlib.Path(sys.argv[1])):
    print("held", flush=True)
    sys.stdin.read()
"""
FLOCKS = {
    "ENOSYS": OSError(errno.ENOSYS, "Function not implemented"),
    "ENOLCK": OSError(errno.ENOLCK, "No locks available"),
    "within a node": None,
}


@pytest.fixture
def file(tmp_path, monkeypatch):
    """As the first release left it: there, and empty."""
    for name, seconds in {"LEASE_SECONDS": 1, "RENEWAL_SECONDS": 0.05, "EXIT_SECONDS": 0.5}.items():
        monkeypatch.setattr(locking, name, seconds)
    (tmp_path / ".lock").touch()
    return tmp_path / ".lock"


@pytest.fixture
def holder(file):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOLDER, file], text=True, **pipes) as process:
        assert process.stdout.readline() == "held\n"
        yield process
        process.kill()


@pytest.mark.parametrize("flock", FLOCKS.values(), ids=FLOCKS)
def test_another_nodes_lock_holds_while_it_lives_and_lapses_when_it_is_killed(file, holder, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=flock))
    with pytest.raises(UserError, match="in use"):
        FolderLock(file, "in use")
    holder.kill()
    FolderLock(file, "in use").release()
    assert list(file.parent.iterdir()) == [file]


def test_with_flock_a_suspended_job_keeps_its_folder(file, holder):
    holder.send_signal(signal.SIGSTOP)
    with pytest.raises(UserError, match="in use"):
        FolderLock(file, "in use")


def test_without_flock_a_suspended_job_that_has_lost_its_folder_ends(file, holder, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=FLOCKS["ENOSYS"]))
    holder.send_signal(signal.SIGSTOP)
    with FolderLock(file, "in use"):
        holder.send_signal(signal.SIGCONT)
        assert holder.wait(60) == 1
    assert f"has lost its lock on {file.parent}" in holder.stderr.read()


def test_a_lease_that_a_crash_left_empty_lapses(file):
    (lease := file.with_name(".lock.lease")).touch()
    with FolderLock(file, "in use"):
        assert lease.read_bytes()


def test_without_a_refusal_it_waits_for_its_turn(file, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=FLOCKS["ENOSYS"]))
    with ThreadPoolExecutor() as pool:
        with FolderLock(file):
            second = pool.submit(FolderLock, file)
            with pytest.raises(TimeoutError):
                second.result(locking.LEASE_SECONDS + 2 * locking.EXIT_SECONDS)
        second.result(60).release()
