import signal
from functools import partial

import pytest
import safetensors.torch
import torch

from harness.kills import differences
from ltc_scale.config.schema import TrainSettings
from ltc_scale.metrics.recorder import Report
from ltc_scale.runs.cards import Result
from ltc_scale.runs.checkpoints import CheckpointCard, Health
from ltc_scale.training.guards import GuardError, check_step, has_collapsed
from ltc_scale.training.step import FIRST_LOSS_SCALE
from tests.faults import injected


def test_a_non_finite_step_on_one_rank_changes_nothing_on_any(train, tmp_path):
    faults = [partial(injected.not_finite, [5], [6], 1), partial(injected.note_state, tmp_path, [5, 7, 8])]
    train(tmp_path, "train.steps=10", world=2, faults=faults)
    states = {step: {(tmp_path / f"state-{rank}-{step}").read_text() for rank in (0, 1)} for step in (5, 7, 8)}
    assert len(states[5]) == 1
    assert states[5] == states[7] != states[8]
    assert Result.load(tmp_path).skipped_steps == 2
    weights = safetensors.torch.load_file(tmp_path / "model/weights.safetensors")
    assert all(tensor.isfinite().all() for tensor in weights.values())


def test_in_fp16_an_overflow_lowers_the_loss_scale_which_a_resumed_run_keeps(train, tmp_path):
    overflow, settings = partial(injected.not_finite, [], [2], 1), ["train.precision=fp16", "train.steps=8"]
    train(tmp_path / "unbroken", *settings, world=2, faults=[overflow])
    stop = partial(injected.send_signal, signal.SIGUSR1, 3, 0)
    train(tmp_path / "run", *settings, world=2, faults=[overflow, stop], status=75)
    train(tmp_path / "run", *settings, world=2)
    assert CheckpointCard.load(tmp_path / "run/checkpoints/step-000000008").loss_scale["scale"] < FIRST_LOSS_SCALE
    assert Result.load(tmp_path / "run").skipped_steps == 0
    assert differences(tmp_path / "run", tmp_path / "unbroken") == []


def test_a_streak_of_non_finite_steps_stops_the_run(train, tmp_path):
    fault = partial(injected.not_finite, [2, 3, *range(5, 21)], [], 0)
    output = train(tmp_path, "train.max_skipped=3", world=2, faults=[fault], status=1)
    assert output.count("not finite for 3 steps in a row, up to step 7") == 1
    assert not (tmp_path / Result.FILE).exists()


def test_ranks_that_disagree_stop_before_their_graph_is_saved(train, tmp_path):
    fault = partial(injected.corrupt_prototype, 6, 1)
    output = train(tmp_path, "train.compare_every=7", world=2, faults=[fault], status=1)
    assert output.count("Error:") == 1 and "the graph of rank 1 differs" in output
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000000004"]


@pytest.mark.parametrize(("factor", "status"), [(1 + 1e-6, 0), (1.1, 1)])
def test_edges_may_differ_in_their_last_bits_only(train, tmp_path, factor, status):
    output = train(tmp_path, "train.steps=2", world=2, faults=[partial(injected.scale_edges, factor, 1)], status=status)
    assert ("Ranks disagree" in output) == bool(status)


def test_a_collapsed_run_is_stopped_and_can_be_told_to_go_on(train, tmp_path):
    settings = ["train.steps=130", "train.batch_per_domain=2", "train.checkpoint_every=120"]
    assert "have collapsed" in train(tmp_path, *settings, faults=[injected.collapse], status=1)
    train(tmp_path, *settings, "train.stop_on_collapse=false", faults=[injected.collapse])
    assert Result.load(tmp_path).resumed_from == 120


def follow(shares_at, steps=1000):
    """Put a run's predictions, 16 a step, through the guard."""
    health, generator = Health(), torch.Generator().manual_seed(0)
    for step in range(1, steps + 1):
        shares = shares_at(step / steps)
        predicted = torch.multinomial(shares, 16, replacement=True, generator=generator).bincount(minlength=len(shares))
        check_step(health, Report(step, {}, {}, predicted.float(), [], 1, False), TrainSettings(), step / steps, steps)
    return health


def only(used, classes):
    return (torch.arange(classes) < used).float()


HEALTHY = {
    "hard: a tenth of 345 classes are ever predicted": lambda progress: only(35, 345),
    "a long tail": lambda progress: torch.arange(1.0, 346) ** -1.5,
    "one class of ten is 80% of the target": lambda progress: torch.tensor([36.0] + [1] * 9),
    "two classes, nine to one": lambda progress: torch.tensor([9.0, 1]),
    "two classes, ninety-nine to one": lambda progress: torch.tensor([99.0, 1]),
    "two classes of ten, ninety-nine to one": lambda progress: torch.tensor([99.0, 1] + [0] * 8),
    "one class at first, while untrained": lambda progress: only(1 if progress < 0.2 else 10, 10),
}


@pytest.mark.parametrize("shares_at", HEALTHY.values(), ids=HEALTHY)
def test_a_hard_or_skewed_target_is_no_collapse(shares_at):
    assert follow(shares_at).collapsed_in_a_row < 50


@pytest.mark.parametrize(("used", "classes"), [(1, 10), (2, 345)])
def test_a_collapse_in_mid_run_is_found(used, classes):
    with pytest.raises(GuardError, match="collapsed"):
        follow(lambda progress: only(used if progress > 0.3 else classes, classes), steps=4000)


def test_a_target_that_the_frozen_stage_found_to_be_of_few_classes_may_stay_so():
    assert has_collapsed(only(2, 345).tolist(), None) and not has_collapsed(only(2, 345).tolist(), 3.0)
    assert has_collapsed(only(1, 10).tolist(), 2.0) and not has_collapsed(only(1, 10).tolist(), 1.1)


def test_a_final_model_that_gives_every_image_one_class_is_no_result(train, tmp_path):
    settings = ["train.steps=100", "train.batch_per_domain=2", "train.checkpoint_every=100"]
    assert "the final model uses" in train(tmp_path, *settings, faults=[injected.collapse_saved_model], status=1)
    assert not (tmp_path / Result.FILE).exists()
