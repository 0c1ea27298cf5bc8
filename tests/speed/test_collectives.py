from pathlib import Path

import pytest
import torch

from benchmarks.traffic import HOP_SECONDS, PAYLOAD_SHARE, projected_efficiency
from harness.transfers import Transfer, count_transfers


def test_one_rank_sends_nothing(tiny, tmp_path):
    assert count_transfers(1, tiny, tmp_path) == []


def test_a_logged_step_sends_the_statistics_once_and_each_gradient_once(tiny, make_job, tmp_path):
    weights = sum(parameter.numel() for parameter in make_job().learner.parameters())
    statistics, *gradients = count_transfers(2, [*tiny, "train.precision=bf16"], tmp_path)
    sums = 4 * 12 * 128
    assert statistics.backward_done is None
    assert sums < statistics.bytes < 1.05 * sums
    early, last = gradients
    assert early.backward_done < last.backward_done == 1
    # The early bucket is in bf16. The last is in float32, and carries the numbers for the log.
    assert 0 < early.bytes // 2 + last.bytes // 4 - weights < 50


def test_only_the_large_sum_is_rounded_and_all_ranks_get_the_same(run_ranks, tmp_path):
    run_ranks(2, Path(__file__).with_name("sums_on_ranks.py"), tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    small, large, count = map(torch.add, first["own"], second["own"])
    gradient = torch.full_like(large, 2)
    torch.testing.assert_close(first["exact"], [small, large, count, gradient], rtol=0, atol=0)
    rounded = sum(saved["own"][1].bfloat16() for saved in (first, second)).float()
    for saved in (first, second):
        torch.testing.assert_close(saved["rounded"], [small, rounded, count, gradient], rtol=0, atol=0)


@pytest.mark.parametrize(("backward_done", "exposed"), [(None, 0.5), (0, 0), (0.9, 0.3), (1, 0.5)])
def test_the_projection_charges_only_what_the_backward_pass_does_not_hide(backward_done, exposed):
    """A transfer of 0.5 s, in a step of 3 s whose backward pass takes 2."""
    size = round((0.5 - 2 * HOP_SECONDS) * PAYLOAD_SHARE * 1e9)
    efficiency = projected_efficiency([Transfer(size, backward_done)], step_seconds=3, gpus=2, gigabits=8)
    assert efficiency == pytest.approx(3 / (3 + exposed))
