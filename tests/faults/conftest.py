import shutil
import signal
from functools import partial

import pytest

from harness.forked_job import ForkedJob
from tests.faults import injected


@pytest.fixture(scope="session")
def start(tiny):
    """Start a run of 20 steps that is saved every 4."""

    def start_job(folder, *settings, world=1, faults=()):
        words = ["train", *tiny, "train.steps=20", "train.checkpoint_every=4", f"run.dir={folder}", *settings]
        return ForkedJob(world, words, partial(injected.several, faults))

    return start_job


@pytest.fixture(scope="session")
def train(start):
    """Run a job to its end, which is the same for all ranks and, whatever the fault, has no traceback."""

    def run(*arguments, status=0, **options):
        with start(*arguments, **options) as job:
            statuses = job.wait()
            assert set(statuses) == {status} and "Traceback" not in job.output, (statuses, job.output)
            return job.output

    return run


@pytest.fixture(scope="session")
def unbroken(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(folder)
    return folder


@pytest.fixture(scope="session")
def unbroken_pair(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken_pair")
    train(folder, world=2)
    return folder


@pytest.fixture(scope="session")
def _interrupted(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("interrupted")
    train(folder, faults=[partial(injected.send_signal, signal.SIGINT, 9, 0)], status=130)
    return folder


@pytest.fixture
def interrupted(_interrupted, tmp_path):
    """A one-rank run that Ctrl-C stopped, with checkpoints at steps 4, 8 and 10."""
    return shutil.copytree(_interrupted, tmp_path / "run")
