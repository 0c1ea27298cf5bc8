"""Whole runs on real ranks with `train.zero` and `train.accumulate`."""

import shutil
import signal
from functools import partial

import pytest
import safetensors.torch
import torch

from harness.kills import differences
from ltc_scale.distributed import ranks
from ltc_scale.runs.cards import Result
from ltc_scale.runs.checkpoints import TENSORS, CheckpointCard
from ltc_scale.runs.history import read_history
from ltc_scale.training.step import FIRST_LOSS_SCALE
from tests.faults import injected

# The clipping is low enough to act, and the rate low enough that rounding does not grow.
RECIPE = (
    *("train.precision=float32", "train.clip_norm=1", "train.learning_rate=2e-5"),
    *("train.batch_per_domain=2", "train.evaluations=1", "train.checkpoint_every=8"),
)


def in_small_pieces(rank):
    """The moments of even this network then travel in several pieces, the last of them short."""
    ranks.PASSING_ELEMENTS = 100_000


@pytest.fixture(scope="module")
def whole_run(train, tmp_path_factory):
    folders = {}

    def run(world, zero):
        if (world, zero) not in folders:
            folder = folders[world, zero] = tmp_path_factory.mktemp("zero")
            output = train(folder, *RECIPE, f"train.zero={zero}", world=world, faults=[in_small_pieces])
            assert "Warning" not in output
        return folders[world, zero]

    return run


def stored(folder, step):
    return safetensors.torch.load_file(folder / f"checkpoints/step-{step:09d}" / TENSORS)


def cut_back(finished, folder, step):
    """A copy of a run as a kill after that step's checkpoint would leave it."""
    shutil.copytree(finished, folder, ignore=shutil.ignore_patterns("model", Result.FILE), dirs_exist_ok=True)
    for checkpoint in (folder / "checkpoints").glob("step-*"):
        if CheckpointCard.load(checkpoint).cursor.step > step:
            shutil.rmtree(checkpoint)
    return folder


def assert_same_training(folder, expected):
    def curves(run):
        lines = read_history(run / "metrics.jsonl")
        return torch.tensor([[*line.losses.values(), line.gradient_norm] for line in lines]).tensor_split([-1], 1)

    (losses, norms), (expected_losses, expected_norms) = curves(folder), curves(expected)
    assert len(losses) == 20 and norms.min() > 1
    torch.testing.assert_close(losses, expected_losses, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(norms, expected_norms, rtol=2e-2, atol=0)
    found, wanted = stored(folder, 20), stored(expected, 20)
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert (found[name].double() - tensor.double()).norm() <= 0.05 * tensor.double().norm(), name


@pytest.mark.parametrize(("world", "zero"), [(2, 1), (3, 2)])
def test_each_stage_gives_the_losses_and_the_checkpoint_of_stage_0(whole_run, world, zero):
    assert_same_training(whole_run(world, zero), whole_run(world, 0))
    assert len(set(Result.load(whole_run(world, zero)).graph_digests)) == 1


def test_a_killed_rank_is_named_and_the_run_resumes_to_the_same_bits(start, train, whole_run, tmp_path):
    settings = [cut_back(whole_run(2, 1), tmp_path, 16), *RECIPE, "train.zero=1"]
    with start(*settings, world=2, faults=[partial(die_in_backward_pass, 18, 1)]) as job:
        assert job.wait() == [1, -signal.SIGKILL]
        assert "The job lost rank 1." in job.output and "Traceback" not in job.output
    train(*settings, world=2, faults=[in_small_pieces])
    assert Result.load(tmp_path).resumed_from == 16
    assert differences(tmp_path, whole_run(2, 1)) == []


def test_three_ranks_resume_stage_2_to_the_same_bits(train, whole_run, tmp_path):
    train(cut_back(whole_run(3, 2), tmp_path, 16), *RECIPE, "train.zero=2", world=3, faults=[in_small_pieces])
    assert Result.load(tmp_path).resumed_from == 16
    assert differences(tmp_path, whole_run(3, 2)) == []


def die_in_backward_pass(step, victim, rank):
    """The others then meet the loss in one of DeepSpeed's collectives."""

    def plant(job):
        next(job.learner.parameters()).register_hook(lambda _: signal.raise_signal(signal.SIGKILL))

    if rank == victim:
        injected.before_step(step, plant)


def test_a_run_resumes_at_another_stage_on_another_number_of_ranks(train, whole_run, tmp_path):
    """Each of two checkpoints of three ranks, one written whole and one divided, goes on the other way on two."""
    for before, zero in [(2, 0), (0, 1)]:
        folder = cut_back(whole_run(3, before), tmp_path / str(zero), 16)
        train(folder, *RECIPE, f"train.zero={zero}", world=2, faults=[in_small_pieces])
        assert Result.load(folder).resumed_from == 16
    assert_same_training(tmp_path / "1", tmp_path / "0")


def overflow_last_bias(step, rank):
    """Only the last rank owns that gradient."""

    def plant(job):
        *_, bias = job.learner.parameters()
        hook = bias.register_hook(lambda gradient: hook.remove() or gradient * torch.inf)

    injected.before_step(step, plant)


def test_in_fp16_an_overflow_in_one_ranks_part_changes_nothing_but_the_scale_of_all(train, tmp_path):
    settings = [*RECIPE, "train.precision=fp16", "train.steps=3", "train.zero=2"]
    faults = [partial(overflow_last_bias, 2), partial(injected.note_state, tmp_path, [1, 2, 3])]
    train(tmp_path, *settings, world=2, faults=faults)
    for rank in (0, 1):
        first, before, after = ((tmp_path / f"state-{rank}-{step}").read_text() for step in (1, 2, 3))
        assert first != before == after
    assert [line.loss is None for line in read_history(tmp_path / "metrics.jsonl")] == [False, True, False]
    assert CheckpointCard.load(tmp_path / "checkpoints/step-000000003").loss_scale["scale"] == FIRST_LOSS_SCALE / 2


def test_an_accumulating_run_counts_its_batches_as_one_and_resumes_exactly(train, tmp_path):
    settings = [
        *RECIPE,
        "train.accumulate=3",
        "train.zero=2",
        "train.steps=null",
        "train.epochs=0.5",
        "train.min_steps=1",
    ]
    train(whole := tmp_path / "whole", *settings, "train.checkpoint_every=2")
    assert CheckpointCard.load(whole / "checkpoints/step-000000004").cursor.position == 24
    last = list(read_history(whole / "metrics.jsonl"))[-1]
    assert last.step == 4 and last.images_per_second * last.step_seconds == pytest.approx(3 * 6)
    train(cut_back(whole, tmp_path / "resumed", 2), *settings)
    assert differences(tmp_path / "resumed", whole) == []
