import pytest
import torch
from torch import nn

from ltc_scale.training.learner import WeightAverage


def averaged(horizon, weights):
    """The average of one weight that takes these values, a step at a time."""
    live = nn.Linear(1, 1, bias=False)
    average = WeightAverage(live, horizon)
    for step, weight in enumerate(weights, 1):
        nn.init.constant_(live.weight, weight)
        average.update(step)
    return average.current(len(weights)).weight.item()


def test_until_the_horizon_it_is_the_plain_mean_and_owes_nothing_to_the_first_weights():
    assert averaged(10, [1, 2, 6]) == pytest.approx(3)


@pytest.mark.parametrize("horizon", [10, 320])
def test_later_it_lags_a_steady_drift_by_about_the_horizon(horizon):
    assert 10 * horizon - averaged(horizon, range(1, 10 * horizon + 1)) == pytest.approx(horizon, rel=0.11)


def test_with_no_horizon_it_is_the_last_weights():
    assert averaged(0, [1, 2, 6]) == 6


def test_it_takes_the_live_buffers_and_leaves_the_live_weights():
    live = nn.BatchNorm1d(1)
    average = WeightAverage(live, 4)
    live.running_mean += 5
    assert average.current(1).running_mean == 5 and torch.equal(live.weight, torch.ones(1))
