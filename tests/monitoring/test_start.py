"""Where start.sh puts Prometheus's database. `make test-cluster` runs it with the real Prometheus."""

import os
import re
import subprocess
from pathlib import Path

import pytest

START = Path(__file__).parents[2] / "monitoring" / "start.sh"


@pytest.fixture
def start(tmp_path):
    def run(*words, **programs):
        for name, script in ({"prometheus": 'echo "$@"'} | programs).items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
            (tmp_path / name).chmod(0o755)
        environment = os.environ | {"PATH": f"{tmp_path}:{os.defpath}"}
        return subprocess.run([START, *words], cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def test_each_folder_of_runs_keeps_one_database_on_the_local_disk(start, tmp_path):
    outputs = [start(runs).stdout for runs in ("runs", tmp_path / "runs", "others")]
    first, again, other = (Path(re.search(r"tsdb\.path=(\S+)", output)[1]) for output in outputs)
    for database in {first, again, other}:
        database.rmdir()
    assert first == again != other and first.parent == Path("/var/tmp")


def test_a_database_on_a_network_file_system_is_refused(start):
    done = start("runs", "127.0.0.1:9090", "database", stat='[ "$1" = -f ] && echo nfs || id -u')
    assert (done.returncode, done.stdout) == (1, "") and "Give a folder on a local disk" in done.stderr
