import mmap
import resource
import subprocess
from functools import partial

import pytest
import torch
from nvidia.dali import Pipeline, fn

from harness.forked_job import ForkedJob
from ltc_scale import cli
from ltc_scale.errors import UserError
from ltc_scale.training.learner import Learner
from tests.faults import injected

TOO_MUCH = 2**50


def in_dali():
    with Pipeline(batch_size=1, num_threads=1, device_id=None) as pipeline:
        pipeline.set_outputs(fn.zeros(shape=[2**25, 2**25]))
    pipeline.run()


def in_a_loader():
    try:
        bytearray(TOO_MUCH)
    except Exception:
        raise UserError("The file is damaged.") from None


def on_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def run_as(command, action, monkeypatch):
    module = cli.COMMANDS[command]
    monkeypatch.setattr(module, f"{command}_arguments", lambda parser: None)
    monkeypatch.setattr(module, command, lambda arguments: action())
    return cli.main([command])


@pytest.mark.parametrize(
    ("command", "action", "message"),
    [
        ("shard", partial(bytearray, TOO_MUCH), "is out of memory. Give fewer --workers, or"),
        ("report", partial(torch.empty, TOO_MUCH), "is out of memory. Give fewer --images, or"),
        ("train", in_dali, "is out of memory. Lower train.batch_per_domain"),
        ("evaluate", partial(mmap.mmap, -1, TOO_MUCH), "is out of memory. Close other programs, or"),
        ("weights", in_a_loader, "is out of memory. Close other programs, or"),
        ("predict", on_a_gpu, "The GPU is out of memory. Free it, or give --device cpu."),
    ],
)
def test_a_lack_of_memory_is_one_line_with_the_commands_remedy(command, action, message, monkeypatch, capsys):
    assert run_as(command, action, monkeypatch) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Error: ") and message in line


def test_a_bug_keeps_its_traceback(monkeypatch):
    with pytest.raises(RuntimeError, match="negative dimension"):
        run_as("train", partial(torch.empty, -1), monkeypatch)


def test_a_limit_that_is_too_low_to_load_torch_is_named(finished_run, shards):
    limit = partial(resource.setrlimit, resource.RLIMIT_AS, (2**30, 2**30))
    command = ["ltc-scale", "evaluate", finished_run, shards]
    done = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.endswith("raise `ulimit -v`.\n") and "Traceback" not in done.stderr


def test_a_rank_that_runs_out_of_memory_says_so_and_the_job_ends(train, tmp_path):
    output = train(tmp_path, world=2, faults=[partial(injected.exhaust_memory, 3, 1)], status=1)
    assert output.count("is out of memory. Lower train.batch_per_domain") == 1


def exhaust_memory_in_the_step(rank):
    Learner.forward = lambda *_: torch.empty(TOO_MUCH)


def test_check_gives_the_remedy_too(tiny, tmp_path):
    with ForkedJob(1, ["check", *tiny, f"run.dir={tmp_path}", "--timeout=600"], exhaust_memory_in_the_step) as job:
        assert job.wait() == [1]
        (line,) = (line for line in job.output.splitlines() if line.startswith("FAILED"))
        assert "training step" in line and "is out of memory. Lower train.batch_per_domain" in line
