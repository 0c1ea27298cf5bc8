import json
import os
import re
import subprocess
from functools import partial

import pytest
import torch

from harness.forked_job import ForkedJob
from ltc_scale import cli, load_model
from ltc_scale.distributed import devices
from ltc_scale.distributed.devices import Gpus, device_for_inference, devices_for_training, find_gpus
from ltc_scale.distributed.launchers import Place, find_place
from ltc_scale.errors import UserError
from ltc_scale.runs.cards import Result
from tests.distributed import pretend

V100, H100 = pretend.card("a", "V100", 7, 0), pretend.card("b")
OLD_DRIVER = """
int cuDriverGetVersion(int *version) { *version = 12020; return 0; }
int nvmlInit(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
"""


@pytest.fixture(scope="module")
def with_old_driver(tmp_path_factory):
    """Run a command with the real torch and DALI on a stand-in for a CUDA 12.2 driver, as `deepspeed` would."""
    if not (torch.version.cuda or "").startswith("13"):
        pytest.skip("that driver is not too old for this torch")
    folder = tmp_path_factory.mktemp("driver")
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(build, input=OLD_DRIVER, text=True, check=True)
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    own = {"LD_LIBRARY_PATH": str(folder), "PYTORCH_NVML_BASED_CUDA_CHECK": "1", "CUDA_VISIBLE_DEVICES": "0,1"}
    return lambda *words: subprocess.run(["ltc-scale", *words], env=os.environ | own, capture_output=True, text=True)


def test_with_an_old_driver_training_stops_with_the_cause_and_the_remedy(with_old_driver, tiny, tmp_path):
    done = with_old_driver("train", *tiny, f"run.dir={tmp_path / 'run'}")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and not (tmp_path / "run").exists()
    assert "the driver supports CUDA 12.2, and torch is built for CUDA 13" in line and "CUDA 12 builds" in line


def test_with_an_old_driver_a_model_is_scored_on_the_cpu(with_old_driver, finished_run, shards):
    done = with_old_driver("evaluate", finished_run, shards, "--json")
    (line,) = done.stderr.splitlines()
    assert line.startswith("Warning: using the CPU") and "the driver supports CUDA 12.2" in line
    assert json.loads(done.stdout)["accuracy"] == pytest.approx(Result.load(finished_run).target_accuracy)


@pytest.mark.parametrize(
    ("capability", "build", "remedy"),
    [
        ((7, 0), pretend.CUDA_13_BUILD, "CUDA 12 builds"),
        ((7, 0), ["sm_70", "sm_90"], None),
        ((7, 5), pretend.CUDA_13_BUILD, None),
        ((8, 9), pretend.CUDA_13_BUILD, None),
        ((12, 0), ["sm_70", "sm_90"], "a newer CUDA"),
        ((12, 0), ["sm_70", "compute_90"], None),
    ],
)
def test_a_card_is_usable_only_if_torch_has_code_for_it(monkeypatch, capability, build, remedy):
    pretend.install(monkeypatch, [pretend.card("a", "card", *capability)], build)
    _, usable, problem = find_gpus()
    assert (usable == {} and remedy in problem) if remedy else (usable, problem) == ({"a": 0}, "")


def test_with_an_old_card_a_model_runs_on_the_cpu_unless_the_gpu_is_asked_for(monkeypatch, finished_run, capsys):
    pretend.install(monkeypatch, [V100])
    assert load_model(finished_run, device="cpu").device.type == "cpu" and capsys.readouterr().err == ""
    assert load_model(finished_run).device.type == "cpu"
    assert re.fullmatch(r"Warning: using the CPU, since .* V100 \(sm_70\).*\n", capsys.readouterr().err)
    for device in ("cuda", "cuda:0"):
        with pytest.raises(UserError, match=r"Choose from: cpu\. .*V100.*CUDA 12 builds"):
            load_model(finished_run, device=device)


def test_a_report_warns_once_however_many_models_it_loads(monkeypatch, finished_run, tmp_path, capsys):
    pretend.install(monkeypatch, [V100])
    assert cli.main(["report", str(finished_run), "--images=9", f"--out={tmp_path / 'report.html'}"]) == 0
    assert capsys.readouterr().err.count("using the CPU") == 1


def test_an_old_card_beside_a_good_one_is_passed_over(monkeypatch):
    pretend.install(monkeypatch, [V100, H100])
    assert [device_for_inference(None)] == devices_for_training([find_gpus()]) == [torch.device("cuda", 1)]
    with pytest.raises(UserError, match="no code for the V100"):
        devices_for_training([find_gpus()] * 2)


def test_a_driver_without_a_gpu_stops_training_unless_the_cpu_is_asked_for(monkeypatch):
    def fail():
        raise RuntimeError("No CUDA GPUs are available")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "init", fail)
    monkeypatch.setattr(devices, "_driver_cuda_version", lambda: 99000)
    with pytest.raises(UserError, match=r"No CUDA GPUs are available.*Ask the scheduler"):
        devices_for_training([find_gpus()])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices_for_training([find_gpus()]) == [torch.device("cpu")]


@pytest.mark.parametrize(
    ("seen", "indexes"),
    [
        pytest.param(["ab", "ab", "c"], [0, 1, 0], id="uneven nodes"),
        pytest.param(["a", "b"], [0, 0], id="each task is shown its own"),
        pytest.param(["ab", "ab", "cd", "cd"], [0, 1, 0, 1], id="closest, socket by socket"),
        pytest.param(["ab", "cd", "ab", "cd"], [0, 0, 1, 1], id="closest, sockets in turn"),
        pytest.param(["ab", "a"], [1, 0], id="one has no choice"),
    ],
)
def test_each_rank_gets_a_gpu_of_its_own(seen, indexes):
    gpus = [Gpus("node", {uuid: index for index, uuid in enumerate(uuids)}) for uuids in seen]
    assert devices_for_training(gpus) == [torch.device("cuda", index) for index in indexes]


def test_a_rank_without_a_gpu_does_not_join_ranks_that_have_one():
    with pytest.raises(UserError, match="Rank 1 on n2 sees no GPU"):
        devices_for_training([Gpus("n1", {"a": 0}), Gpus("n2", {})])


@pytest.mark.parametrize(("seen", "warnings"), [(["ab", "ab"], 0), (["a", "b"], 1)])
def test_real_ranks_agree_on_their_gpus(tiny, seen, warnings):
    with ForkedJob(2, ["train", *tiny], partial(pretend.show_choice, seen)) as job:
        assert job.wait() == [0, 0], job.output
        assert sorted(re.findall(r"\d takes \w", job.output)) == ["0 takes a", "1 takes b"]
        assert job.output.count("do not see each other's GPUs") == warnings


@pytest.mark.parametrize("command", ["train", "check"])
def test_real_ranks_that_would_share_a_gpu_all_leave_with_one_message(tiny, command):
    with ForkedJob(2, [command, *tiny], partial(pretend.show_choice, ["a", "a"])) as job:
        assert job.wait() == [1, 1]
        assert re.fullmatch(r"Error: 2 ranks on \S+ would share 1 GPU\. Start one rank for each.*\n", job.output)


def test_a_rank_knows_how_many_are_on_its_own_node(monkeypatch):
    step = {"STEP_NUM_TASKS": "9", "STEP_TASKS_PER_NODE": "4(x2),1", "NODEID": "2", "PROCID": "8", "LOCALID": "0"}
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": value for name, value in step.items()})
    assert find_place() == Place(rank=8, world=9, local_rank=0, local_world=1)
