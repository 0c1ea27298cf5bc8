import pytest
from hypothesis import given
from hypothesis import strategies as st

from ltc_scale.config.automatic import resolve
from ltc_scale.config.loading import load_config
from ltc_scale.runs.checkpoints import Cursor
from ltc_scale.training.plan import Plan

DOMAINNET = resolve(load_config("domainnet_r101"), gpu=True).train
LARGEST_DOMAIN = 120_906


def test_more_ranks_take_fewer_steps_down_to_the_floor_at_a_higher_rate():
    one, four, many = (Plan(DOMAINNET, 16 * ranks, LARGEST_DOMAIN) for ranks in (1, 4, 64))
    assert (one.steps, four.steps, many.steps) == (151_133, 37_784, DOMAINNET.min_steps)
    assert (one.learning_rate, four.learning_rate, many.learning_rate) == pytest.approx((5e-5, 1e-4, 4e-4))


@given(stretches=st.lists(st.tuples(st.integers(1, 4), st.integers(0, 40)), max_size=4), last=st.integers(1, 4))
def test_changes_of_world_size_keep_the_epochs_and_the_evaluations(stretches, last):
    settings = DOMAINNET.model_copy(update={"epochs": 3, "min_steps": 1})
    cursor, evaluations = Cursor(), 0
    for ranks, steps in [*stretches, (last, 10**6)]:
        plan = Plan(settings, 2 * ranks, 240)
        for _ in range(min(steps, plan.steps_left(cursor))):
            assert 0 < plan.rate_factor(cursor.progress) <= 1
            plan.advance(cursor)
            evaluations += plan.evaluation_due(cursor)
        cursor = Cursor.model_validate_json(cursor.model_dump_json())
    assert cursor.progress == 1
    assert 3 * 240 <= cursor.position < 3 * 240 + 8
    assert evaluations == settings.evaluations


@pytest.mark.parametrize(
    ("images", "settings", "steps"),
    [(100, [], 300), (3200, [], 1000), (10**6, [], 2000), (10**6, ["train.epochs=1"], 62_500)],
)
def test_the_default_length_follows_the_data_within_bounds(images, settings, steps):
    assert (
        Plan(resolve(load_config(None, ["train.finetune=true", *settings]), gpu=False).train, 16, images).steps == steps
    )
