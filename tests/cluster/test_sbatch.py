import os
import shutil
import sys
import time

import pytest

from harness.forked_job import ForkedJob
from harness.kills import differences
from ltc_scale.runs.cards import Result
from tests.cluster.services import ROOT
from tests.launching.gate import Gate

pytestmark = pytest.mark.cluster

SECONDS_FOR_A_SIGNAL = 5
PREEMPT = ["sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true"]


def test_a_two_node_job_survives_preemption_and_its_time_limit_while_prometheus_follows(
    slurm, prometheus, tiny, free_port, tmp_path
):
    run, unbroken, gate = tmp_path / "run", tmp_path / "unbroken", Gate(tmp_path / "gate", 8, 16, 30)
    with ForkedJob(2, ["train", "--config=digits_small", *tiny, f"run.dir={unbroken}"]) as reference:
        assert reference.wait() == [0, 0], reference.output
    watched = [f"monitoring.port={free_port()}", f"monitoring.discovery={prometheus.targets}"]
    job = slurm.submit("--nodes=2", "digits_small", *tiny, *watched, f"run.dir={run}", env=gate.environment)

    def stop_at(step, *command):
        slurm.wait_for(job, lambda: prometheus.values(f'ltc_step{{run="{run}"}}') == [step - 1])
        if command:
            slurm.run(*command)
            time.sleep(SECONDS_FOR_A_SIGNAL)
        gate.open(step)

    stop_at(8, *PREEMPT)
    slurm.restart_now(job)
    stop_at(16, "scancel", "--batch", "--signal=USR1", job)  # What SLURM sends before the time limit.
    slurm.restart_now(job)
    stop_at(30)
    slurm.wait_for_state(job, "COMPLETED")

    output, result = slurm.output(job), Result.load(run)
    assert "PREEMPTION" in output and "Stopped by SIGTERM" in output and "Stopped by SIGUSR1" in output, output
    assert output.count("requeueing") == 1 and slurm.show(job)["Restarts"] == "2"
    assert output.count("Staging") <= 1 and list((slurm.folder / "local").glob("ltc-scale-*/*.tar"))
    assert differences(run, unbroken) == []
    (starts,) = prometheus.query(f'ltc_resumed_from_step{{run="{run}"}}[1h]')
    steps = sorted({int(step) for _, step in starts["values"]})
    assert len(steps) == 3 and steps[0] == 0 and steps[-1] == result.resumed_from > 16
    accuracy = prometheus.values(f'last_over_time(ltc_accuracy_ratio{{run="{run}", role="target"}}[1h])')
    assert accuracy == [pytest.approx(result.target_accuracy / 100)]


def test_in_an_array_each_task_has_a_target_and_only_the_warned_one_requeues(slurm, tiny, tmp_path):
    gate, settings = Gate(tmp_path / "gate", 5), [word for word in tiny if not word.startswith("data.target")]
    array = slurm.submit("--array=0-2", "digits_small", *settings, f"run.dir={tmp_path}", env=gate.environment)
    finishing, cancelled, warned = (f"{array}_{number}" for number in range(3))
    histories = [tmp_path / target / "metrics.jsonl" for target in ("blue", "green", "red")]
    slurm.wait_for(warned, lambda: all(path.exists() and path.read_text().count("\n") == 4 for path in histories))
    slurm.run("scancel", cancelled)
    slurm.run("scancel", "--signal=USR1", warned)
    time.sleep(SECONDS_FOR_A_SIGNAL)
    gate.open(5)

    slurm.wait_for_state(warned, "PENDING")
    slurm.wait_for_state(cancelled, "CANCELLED")
    slurm.wait_for_state(finishing, "COMPLETED")
    assert [slurm.show(job)["Restarts"] for job in (finishing, cancelled, warned)] == ["0", "0", "1"]
    assert "Stopped by SIGTERM and saved" in slurm.output(cancelled)
    assert Result.load(tmp_path / "blue").target == "blue"


def test_a_job_that_fails_does_not_requeue(slurm):
    job = slurm.submit("--nodes=2", "digits_small", "train.stepz=1")
    slurm.wait_for_state(job, "FAILED")
    assert slurm.show(job)["Restarts"] == "0" and "Did you mean 'train.steps'" in slurm.output(job)


@pytest.fixture
def placed(slurm):
    """Each rank as NODE:GPUS:CORES, from a program that the script finds as it would the real one."""
    program = slurm.folder / ".venv" / "bin" / "ltc-scale"
    program.parent.mkdir(parents=True, exist_ok=True)
    program.write_text(
        "#!/bin/sh -u\n: $MASTER_ADDR; echo $SLURMD_NODENAME:${CUDA_VISIBLE_DEVICES-}:$SLURM_CPUS_PER_TASK"
    )
    program.chmod(0o755)

    def run(flags):
        job = slurm.submit(flags, "digits_small", env={"PATH": os.defpath})
        slurm.wait_for_state(job, "COMPLETED")
        return " ".join(sorted(slurm.output(job).split()))

    yield run
    shutil.rmtree(slurm.folder / ".venv")


FOUR_RANKS = "n1:0,1:2 n1:0,1:2 n2:0,1:2 n2:0,1:2"
THREE_RANKS = "n1:0,1:2 n1:0,1:2 n2:0:2"


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("--nodes=2 --gpus-per-node=2 --exclusive", FOUR_RANKS),
        ("--nodes=2 --gpus-per-node=2 --cpus-per-gpu=2", FOUR_RANKS),
        ("--nodes=2 --gres=gpu:2 --cpus-per-task=4", FOUR_RANKS),
        ("--nodes=2 --exclusive", FOUR_RANKS),
        ("--nodes=2 --ntasks-per-node=1 --gpus-per-node=2 --cpus-per-task=3", "n1:0,1:3 n2:0,1:3"),
        ("--nodes=2 --ntasks-per-node=2 --exclusive", "n1::2 n1::2 n2::2 n2::2"),
        ("--nodes=2 --exclusive --gpus-per-node=1", "n1:0:4 n2:0:4"),
        ("--nodes=2 --exclusive --gres=gpu:1", "n1:0:4 n2:0:4"),
        ("--nodes=1 --exclusive --gpus=1", "n1:0:4"),
        ("--nodes=2 --gpus=3 --cpus-per-gpu=2", THREE_RANKS),
        ("--nodes=2 --gpus=3 --exclusive", THREE_RANKS),
        ("--ntasks=3 --gpus-per-task=1 --cpus-per-task=2", THREE_RANKS),
        ("--gpus=3 --ntasks-per-gpu=1 --exclusive", THREE_RANKS),
        ("--nodes=2 --gpus-per-node=2 --exclusive --gpu-bind=closest", FOUR_RANKS),
        ("--nodes=2 --gpus-per-node=2 --exclusive --gpu-bind=single:1", FOUR_RANKS),
        ("--nodes=2 --gpus-per-node=2 --exclusive --gpu-bind=none", FOUR_RANKS),
        ("--nodes=2 --export=NONE", "n1::1 n2::1"),
        ("--nodes=2 --export=NIL --gpus-per-node=2 --exclusive", FOUR_RANKS),
        ("--nodes=2 --export=LANG=C", "n1::1 n2::1"),
    ],
)
def test_ranks_gpus_and_cores_follow_the_sites_flags(placed, flags, ranks):
    assert placed(flags) == ranks


def test_ranks_go_where_the_gpus_are_and_see_none_of_another_jobs(slurm, placed):
    other = slurm.run("sbatch", "--parsable", "--nodelist=n1", "--gpus=1", "--wrap=sleep 600")
    slurm.wait_for_state(other, "RUNNING")
    assert placed("--nodes=2 --gpus=3 --cpus-per-task=3") == "n1:1:1 n2:0,1:1 n2:0,1:1"


def test_too_few_cores_are_an_error_and_not_a_wait(slurm):
    job = slurm.submit("--gpus=3", "digits_small")
    slurm.wait_for_state(job, "FAILED")
    assert "n1 has 1 cores for 2 ranks" in slurm.output(job)


def test_ranks_under_a_bare_srun_never_share_a_gpu(slurm, tiny, tmp_path):
    command = [sys.executable, "-m", "tests.distributed.pretend", "train", *tiny, f"run.dir={tmp_path}"]
    flags = ["--nodes=2", "--ntasks=3", "--gpus-per-node=1", "--exclusive", f"--chdir={ROOT}"]
    slurm.run("srun", *flags, f"--output={tmp_path / 'log'}", *command, check=False)
    output = (tmp_path / "log").read_text()
    assert output.count("Error:") == 1 and "2 ranks on n1 would share 1 GPU." in output, output


def test_check_runs_through_the_script_and_under_a_bare_srun(slurm, tiny, tmp_path):
    words, environment = [*tiny, f"run.dir={tmp_path}/run", "--timeout=600"], Gate(tmp_path / "gate").environment
    job = slurm.submit("--nodes=1", "--check", "digits_small", *words, env=environment)
    slurm.wait_for_state(job, "COMPLETED")
    assert "ready to start" in slurm.output(job)
    assert "2 ranks sum" in slurm.run("srun", "--nodes=2", "ltc-scale", "check", *words, env=environment)


def test_a_job_that_saves_within_its_grace_time_comes_back(slurm, tiny, tmp_path):
    gate = Gate(tmp_path / "gate", 5)
    job = slurm.submit("--partition=graceful", "digits_small", *tiny, f"run.dir={tmp_path}/run", env=gate.environment)
    slurm.wait_for(job, lambda: gate.reached(5))
    slurm.run(*PREEMPT)
    slurm.wait_for(job, lambda: slurm.show(job).get("PreemptTime", "None") != "None")
    time.sleep(SECONDS_FOR_A_SIGNAL)
    gate.open(5)
    slurm.wait_for_state(job, "PENDING")
    assert "Stopped by SIGTERM and saved" in slurm.output(job)
