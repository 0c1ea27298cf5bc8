import time

import pytest

from benchmarks.forked_job import ForkedJob
from benchmarks.kill_points import differences
from ltc_scale.reporting.result import Result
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


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("--nodes=2 --gpus-per-node=2 --exclusive", ["n1:2", "n1:2", "n2:2", "n2:2"]),
        ("--nodes=2 --gpus-per-node=2 --cpus-per-gpu=2", ["n1:2", "n1:2", "n2:2", "n2:2"]),
        ("--nodes=2 --gres=gpu:2 --cpus-per-task=4", ["n1:2", "n1:2", "n2:2", "n2:2"]),
        ("--nodes=2 --ntasks-per-node=1 --gpus-per-node=2 --cpus-per-task=3", ["n1:3", "n2:3"]),
        ("--nodes=2 --ntasks-per-node=2 --exclusive", ["n1:2", "n1:2", "n2:2", "n2:2"]),
    ],
)
def test_ranks_and_cores_follow_the_sites_flags(slurm, tmp_path, flags, ranks):
    (tmp_path / "where").write_text('echo "$SLURMD_NODENAME:$SLURM_CPUS_PER_TASK"')
    job = slurm.submit(
        flags, "digits_small", env=Gate(tmp_path / "gate").environment | {"LTC_SCALE": f"sh {tmp_path}/where"}
    )
    slurm.wait_for_state(job, "COMPLETED")
    assert sorted(slurm.output(job).split()) == ranks


def test_check_runs_through_the_script_and_under_a_bare_srun(slurm, tiny, tmp_path):
    words, environment = [*tiny, f"run.dir={tmp_path}", "--timeout=600"], Gate(tmp_path / "gate").environment
    job = slurm.submit("--nodes=1", "--check", "digits_small", *words, env=environment)
    slurm.wait_for_state(job, "COMPLETED")
    assert "ready to start" in slurm.output(job)
    assert "2 ranks sum" in slurm.run("srun", "--nodes=2", "ltc-scale", "check", *words, env=environment)


def test_a_job_that_saves_within_its_grace_time_comes_back(slurm, tiny, tmp_path):
    gate = Gate(tmp_path / "gate", 5)
    job = slurm.submit("--partition=graceful", "digits_small", *tiny, f"run.dir={tmp_path}", env=gate.environment)
    slurm.wait_for(job, lambda: gate.reached(5))
    slurm.run(*PREEMPT)
    slurm.wait_for(job, lambda: slurm.show(job).get("PreemptTime", "None") != "None")
    time.sleep(SECONDS_FOR_A_SIGNAL)
    gate.open(5)
    slurm.wait_for_state(job, "PENDING")
    assert "Stopped by SIGTERM and saved" in slurm.output(job)
