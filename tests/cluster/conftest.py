import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.cluster.services import Prometheus, Slurm


@pytest.fixture(scope="session")
def _slurm(free_port):
    assert shutil.which("slurmctld") and shutil.which("munged"), "Install slurm-wlm and munge."
    assert os.getuid() == 0, "slurmd needs root."
    # A short path, since sockets go in it.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder, Slurm(Path(folder)) as slurm:
        slurm.start(free_port)
        yield slurm


@pytest.fixture
def slurm(_slurm):
    yield _slurm
    _slurm.cancel_all()


@pytest.fixture(scope="session")
def prometheus(free_port, tmp_path_factory):
    assert shutil.which("prometheus"), "Install prometheus."
    with Prometheus(tmp_path_factory.mktemp("monitoring")) as prometheus:
        prometheus.start(free_port)
        yield prometheus
