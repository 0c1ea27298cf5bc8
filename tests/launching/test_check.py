import json
import re
import shutil
import subprocess
import time
from functools import partial

import pytest

from harness.forked_job import ForkedJob
from ltc_scale.data.manifest import Manifest

PATIENT = "--timeout=600"


def check(world, *words):
    with ForkedJob(world, ["check", *words]) as job:
        statuses = job.wait()
        assert "Traceback" not in job.output, job.output
        return statuses, job.output


def verdicts(output):
    return {name.strip(): verdict for verdict, name in re.findall(r"^(ok|FAILED) +(.{14})", output, re.MULTILINE)}


def test_a_sound_job_passes_on_all_ranks_and_leaves_nothing(tiny, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"run": {"dir": str(tmp_path / "run")}}))
    statuses, output = check(2, tmp_path / "config.json", *tiny, PATIENT)
    assert statuses == [0, 0], output
    assert list(verdicts(output).values()) == ["ok"] * 8
    assert "2 ranks sum" in output and f"{tmp_path / 'run'} needs" in output
    assert not (tmp_path / "run").exists()


def test_every_fault_is_reported_in_one_go(tiny, shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "shards")
    tar = copy / Manifest.load(copy).splits["blue"]["train"].shards[0].path
    tar.write_bytes(bytes(tar.stat().st_size))
    faults = [f"data.shards={copy}", f"model.pretrained={tmp_path / 'none.pt'}", "train.keep_checkpoints=1000000000000"]
    statuses, output = check(2, *tiny, *faults, f"run.dir={tmp_path / 'run'}", PATIENT)
    assert statuses == [1, 1]
    failed = [name for name, verdict in verdicts(output).items() if verdict == "FAILED"]
    assert failed == ["shards", "weights", "decoding", "training step", "run folder"]
    assert str(tar) in output and "none.pt" in output and output.count("Error:") == 1


@pytest.mark.parametrize("command", ["check", "train"])
def test_bad_input_ends_all_ranks_with_one_message(tiny, command):
    with ForkedJob(2, [command, "--local_rank=0", *tiny, "data.target=rde"]) as job:
        assert job.wait() == [1, 1]
        assert job.output.count("Error:") == 1 and "Did you mean 'red'" in job.output


def never_start(absent, rank):
    if rank == absent:
        time.sleep(3600)


def test_a_rank_that_never_comes_ends_the_check(tiny):
    with ForkedJob(2, ["check", *tiny, "--timeout=2"], partial(never_start, 1)) as job:
        assert job.wait([0])[0] == 1
        assert "rank 0 is still meeting the other ranks" in job.output


@pytest.mark.gpu
def test_on_a_gpu_it_names_the_driver_and_decodes_there(tiny, tmp_path):
    command = ["ltc-scale", "check", *tiny, f"run.dir={tmp_path}", PATIENT]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "the driver supports CUDA" in output and "on the GPU" in output
