"""A CPU is told that compiling is worth a try, so that real ranks rehearse it."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from harness.forked_job import ForkedJob
from harness.kills import differences
from ltc_scale.runs.cards import Result
from ltc_scale.training.fast_path import rehearsal
from tests.faults import injected


def rehearse_on_cpu(cache, faults, rank):
    """With `faults`, each rank has a host of its own, and its rehearsal the fault of that rank's number."""
    os.environ["XDG_CACHE_HOME"] = str(cache)
    rehearsal.worth_trying = lambda device: rehearsal.FastPath(compiled=True)
    if faults:
        os.environ.update(FAULT=faults[rank], XDG_CACHE_HOME=str(cache / str(rank)))
        rehearsal.COMMAND = [sys.executable, str(Path(__file__).with_name("planted_trial.py"))]
        rehearsal.socket = type("Host", (), {"gethostname": lambda: f"node{rank}"})


@pytest.fixture
def train(tiny, tmp_path):
    def run(name, *settings, world=1, faults=(), injections=(), status=0):
        words = ["train", *tiny, "train.steps=8", "train.compile=auto", f"run.dir={tmp_path / name}", *settings]
        prepare = partial(injected.several, [partial(rehearse_on_cpu, tmp_path / "cache", faults), *injections])
        with ForkedJob(world, words, prepare) as job:
            assert job.wait() == [status] * world and "Traceback" not in job.output, job.output
            return job.output

    return run


def test_a_passed_rehearsal_is_remembered_and_a_killed_compiled_run_resumes_to_the_same_bits(train, tmp_path):
    output = train("unbroken", "train.checkpoint_every=2", world=2)
    assert output.count("Rehearsing") == 1 and "not compiled" not in output, output
    assert Result.load(tmp_path / "unbroken").compiled
    kills = [partial(injected.send_signal, signal.SIGKILL, 6, rank) for rank in (0, 1)]
    output = train("killed", "train.checkpoint_every=2", world=2, injections=kills, status=-signal.SIGKILL)
    assert "Rehearsing" not in output and "not compiled" not in output, output
    train("killed", "train.compile=true", world=2)
    assert Result.load(tmp_path / "killed").resumed_from > 0
    assert differences(tmp_path / "killed", tmp_path / "unbroken") == []


REASONS = {
    "hang": "took over train.rehearsal_timeout, 1 s",
    "crash": "was killed by SIGABRT",
    "silent exit": "failed: exit status 3",
    "error": "failed: RuntimeError: no kernel image",
    "wrong features": "failed: the features differ",
    "wrong loss": "failed: the losses differ",
    "wrong gradient": "failed: the gradients of backbone.0 differ",
}


@pytest.mark.parametrize("fault", REASONS)
def test_a_failed_rehearsal_costs_one_line_and_leaves_the_plain_run(train, finished_run, tmp_path, fault):
    timeout = f"train.rehearsal_timeout={1 if fault == 'hang' else 600}"
    output = train("run", "train.steps=40", timeout, faults=[fault])
    (line,) = [line for line in output.splitlines() if "without train.compile" in line]
    assert REASONS[fault] in line
    assert Result.load(tmp_path / "run").compiled is False
    assert differences(tmp_path / "run", finished_run) == []


def test_one_nodes_failure_keeps_all_ranks_plain_and_is_remembered_for_that_shape(train):
    for name, rehearsed in [("first", True), ("second", False)]:
        output = train(name, world=2, faults=["none", "crash"])
        assert output.count("its rehearsal on node1 was killed") == 1 and "not compiled" in output
        assert ("Rehearsing" in output) == rehearsed
    assert "Rehearsing" in train("larger", "train.batch_per_domain=5", world=2, faults=["crash", "crash"])


def test_false_forbids_a_rehearsal(train):
    assert "Rehears" not in train("run", "train.compile=false", faults=["crash"])


@pytest.mark.gpu
def test_a_gpu_passes_both_rehearsals(tiny, tmp_path):
    settings = [*tiny, "train.compile=auto", "train.capture=auto", "train.steps=80", f"run.dir={tmp_path / 'run'}"]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(["ltc-scale", "train", *settings], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "goes on without" not in done.stderr, done.stderr
    result = Result.load(tmp_path / "run")
    assert result.compiled and result.captured and min(result.source_accuracy.values()) > 70
