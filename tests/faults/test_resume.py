import json
import math
import signal
from functools import partial

import pytest

from harness.kills import differences, kill_at
from ltc_scale.runs.cards import Result
from ltc_scale.runs.history import read_history
from tests.faults import injected

# Each kill meets what the kill before it left behind.
KILLS = [
    ("open metrics.jsonl", 3),  # before any checkpoint
    (r"open checkpoints/\.partial/state\.safetensors", 3),  # in the second save
    (r"os\.rename checkpoints/\.partial", 2),  # a save is whole, and not yet visible
    (r"shutil\.rmtree checkpoints/\.discarded", 3),  # an old checkpoint is half way out
    (r"os\.rename model/.*model\.json.*", 1),  # the model is half written
]


def test_a_run_killed_again_and_again_ends_bit_identical(start, train, unbroken, tmp_path):
    for pattern, occurrence in KILLS:
        with start(tmp_path, faults=[partial(kill_at, tmp_path, pattern, occurrence, 0)]) as job:
            assert job.wait() == [-signal.SIGKILL], (pattern, job.output)
            assert "damaged" not in job.output
    train(tmp_path)
    assert differences(tmp_path, unbroken) == []
    assert [line["step"] for line in map(json.loads, (tmp_path / "metrics.jsonl").open())] == list(range(1, 21))
    assert Result.load(tmp_path).resumed_from == 20
    assert sorted(path.name[-2:] for path in (tmp_path / "checkpoints").glob("step-*")) == ["12", "16", "20"]


def test_a_signal_to_one_rank_stops_all_at_one_step_and_loses_nothing(train, unbroken_pair, tmp_path):
    for number, step, victim, status in [(signal.SIGUSR1, 5, 1, 75), (signal.SIGTERM, 13, 0, 143)]:
        output = train(tmp_path, world=2, faults=[partial(injected.send_signal, number, step, victim)], status=status)
        assert output.count(f"Stopped by {number.name} and saved at step {step + 1}.") == 1
    train(tmp_path, world=2)
    assert Result.load(tmp_path).resumed_from == 14
    assert differences(tmp_path, unbroken_pair) == []


def test_being_cancelled_outranks_the_warning_so_the_job_does_not_requeue(train, tmp_path):
    cancel, warn = (partial(injected.send_signal, number, 2) for number in (signal.SIGTERM, signal.SIGUSR1))
    assert "SIGUSR1, SIGTERM" in train(tmp_path, world=2, faults=[partial(cancel, 0), partial(warn, 1)], status=143)


def images_by_domain(folder, world):
    """In the order in which one rank would have met them."""
    steps = zip(*((folder / f"images-{rank}").read_text().splitlines() for rank in range(world)), strict=True)
    batches = [line.split() for step in steps for line in step]
    return [[image for batch in batches for image in batch[first : first + 4]] for first in (0, 4)]


@pytest.mark.parametrize("world", [1, 3])
def test_two_ranks_resume_as_more_or_fewer_with_no_image_skipped_or_repeated(train, tmp_path, world):
    length = ["train.steps=null", "train.epochs=2", "train.min_steps=1", "train.warmup=0"]  # 96 images of each domain
    stop = partial(injected.send_signal, signal.SIGUSR1, 5, 0)
    run, before, after, whole = (tmp_path / name for name in ("run", "before", "after", "whole"))
    for folder in (before, after, whole):
        folder.mkdir()
    train(run, *length, world=2, faults=[stop, partial(injected.note_images, before)], status=75)
    train(run, *length, world=world, faults=[partial(injected.note_images, after)])
    train(whole, *length, faults=[partial(injected.note_images, whole)])

    parts = zip(images_by_domain(before, 2), images_by_domain(after, world), images_by_domain(whole, 1), strict=True)
    for first_half, second_half, expected in parts:
        assert len(expected) == 96 and len(set(expected)) >= 48
        assert (first_half, second_half) == (expected[:48], expected[48:])
    history, first_rate = list(read_history(run / "metrics.jsonl")), next(read_history(whole / "metrics.jsonl"))
    assert [line.step for line in history] == list(range(1, 7 + 12 // world))
    assert history[6].progress == pytest.approx(0.5 + world / 24)
    # Half way down the cosine, from a peak that goes with the root of the batch.
    assert history[6].learning_rate == pytest.approx(0.5 * first_rate.learning_rate * math.sqrt(world))
