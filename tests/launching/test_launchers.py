import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from harness.forked_job import ForkedJob
from harness.kills import differences
from ltc_scale.runs.cards import Result
from tests.launching.gate import Gate, wait_until

SCRIPT = Path(__file__).parents[2] / "launch" / "train.py"


@pytest.fixture(scope="module")
def settings(tiny):
    return [*tiny, "train.steps=16"]


@pytest.fixture(scope="module")
def two_ranks(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    with ForkedJob(2, ["train", *settings, f"run.dir={folder}"]) as job:
        assert job.wait() == [0, 0], job.output
    return folder


class Launches:
    """Commands that share a log and a gate at step 5, on at most two cores: torchrun's ranks would take all."""

    def __init__(self, folder):
        self.gate, self.log, self.started = Gate(folder / "gate", 5), folder / "log", []

    def start(self, *command):
        cores = sorted(os.sched_getaffinity(0))[:2]
        with self.log.open("a") as log:
            process = subprocess.Popen(
                ["taskset", "--cpu-list", ",".join(map(str, cores)), *map(str, command)],
                env=self.gate.environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.started.append(process)
        return process

    def finish(self, *processes):
        assert [process.wait(600) for process in processes] == [0] * len(processes), self.log.read_text()


@pytest.fixture
def launches(tmp_path):
    yield (launches := Launches(tmp_path))
    for process in launches.started:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM if process.poll() is None else signal.SIGKILL)
        process.wait()


def running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_deepspeed_leaves_no_orphans_when_killed_and_resumes_on_two_nodes(
    launches, settings, two_ranks, free_port, tmp_path
):
    train = [SCRIPT, *settings, f"run.dir={tmp_path / 'run'}"]
    launcher = launches.start("deepspeed", "--num_gpus", 2, "--master_port", free_port(), *train)
    wait_until(lambda: launches.gate.reached(5) or launcher.poll() is not None)
    family = psutil.Process(launcher.pid).children(recursive=True)
    launcher.kill()
    launcher.wait()
    time.sleep(3)  # Ranks look for their launcher twice a second.
    launches.gate.open(5)
    wait_until(lambda: not any(map(running, family)), launches.log.read_text)
    assert "Stopped by SIGTERM" in launches.log.read_text()

    (tmp_path / "hostfile").write_text("first slots=1\nsecond slots=1\n")
    nodes = ["--hostfile", tmp_path / "hostfile", "--no_ssh", "--master_addr=127.0.0.1", "--master_port", free_port()]
    launches.finish(*[launches.start("deepspeed", *nodes, "--node_rank", node, *train) for node in (0, 1)])
    assert 5 <= Result.load(tmp_path / "run").resumed_from < 16
    assert differences(tmp_path / "run", two_ranks) == []


@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun --nproc-per-node 2 --master-port {port}",
        "accelerate launch --use_deepspeed --num_processes 2 --main_process_port {port}",
    ],
    ids=["torchrun", "accelerate"],
)
def test_other_launchers_start_the_same_training(launches, settings, two_ranks, free_port, tmp_path, launcher):
    launches.gate.open(5)
    command = launcher.format(port=free_port()).split()
    launches.finish(launches.start(*command, SCRIPT, *settings, f"run.dir={tmp_path / 'run'}"))
    assert differences(tmp_path / "run", two_ranks) == []


def test_the_plain_command_starts_the_same_training(launches, tiny, finished_run, tmp_path):
    launches.gate.open(5)
    launches.finish(launches.start("ltc-scale", "train", *tiny, f"run.dir={tmp_path / 'run'}"))
    assert differences(tmp_path / "run", finished_run) == []
