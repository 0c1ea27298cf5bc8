import signal
from functools import partial

from harness.kills import differences
from ltc_scale.runs.cards import Result
from tests.faults import injected

TIMEOUT = 8


def test_a_dead_rank_is_named_once_and_ends_the_others(start, tmp_path):
    with start(tmp_path, world=3, faults=[partial(injected.send_signal, signal.SIGKILL, 3, 2)]) as job:
        assert job.wait() == [1, 1, -signal.SIGKILL]
        assert job.output.count("Error:") == 1 and "The job lost rank 2." in job.output
        assert "Traceback" not in job.output


def test_a_hung_rank_is_named_and_the_run_resumes_exactly(train, unbroken_pair, tmp_path):
    output = train(tmp_path, f"train.timeout={TIMEOUT}", world=2, faults=[partial(injected.hang, 7, 1)], status=1)
    assert output.count(f"No progress for {TIMEOUT} s: rank 1 is not responding") == 1
    train(tmp_path, world=2)
    assert Result.load(tmp_path).resumed_from == 4
    assert differences(tmp_path, unbroken_pair) == []


def test_a_frozen_first_rank_is_named_by_another(start, tmp_path):
    freeze = partial(injected.send_signal, signal.SIGSTOP, 3, 0)
    with start(tmp_path, f"train.timeout={TIMEOUT}", world=2, faults=[freeze]) as job:
        assert job.wait([1]) == [None, 1]
        assert "rank 0 is not responding" in job.output


def test_a_slow_start_and_a_long_evaluation_are_no_hang(train, tmp_path):
    slow = [partial(injected.slow_start, TIMEOUT + 2), partial(injected.slow_evaluation, TIMEOUT + 2)]
    train(tmp_path, f"train.timeout={TIMEOUT}", "train.steps=4", "train.evaluation_images=5", faults=slow)
    assert Result.load(tmp_path).target_images == 23
