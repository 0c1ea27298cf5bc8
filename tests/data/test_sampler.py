import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ltc_scale.data.augmentation import draws
from ltc_scale.data.sampler import WINDOW, Sampler


@given(
    size=st.integers(1, 300),
    per_shard=st.integers(1, 40),
    batch=st.integers(1, 20),
    worlds=st.lists(st.integers(1, 5), min_size=1, max_size=3),
)
def test_ranks_share_no_image_and_miss_none_even_as_their_number_changes(size, per_shard, batch, worlds):
    taken, position = [], 0
    while position < 3 * size:
        world = worlds[position % len(worlds)]
        for rank in range(world):
            taken += Sampler(np.arange(size) // per_shard, 7, 1).rows(position + rank * batch, batch).tolist()
        position += world * batch
    for start in range(0, 3 * size, size):
        assert sorted(taken[start : start + size]) == list(range(size))


def test_the_order_differs_by_seed_domain_and_pass():
    shards = np.arange(100) // 10
    keys = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 100)]
    assert len({tuple(Sampler(shards, seed, domain).rows(start, 100)) for seed, domain, start in keys}) == len(keys)


def test_reads_stay_within_a_few_tars_at_a_time():
    shards = np.arange(2000) // 100
    for window in Sampler(shards, 0, 0).rows(0, 2000).reshape(-1, 100 * WINDOW):
        assert len(set(shards[window])) == WINDOW


@given(position=st.integers(0, 10**10), before=st.integers(1, 9))
def test_an_images_augmentation_depends_on_its_position_and_not_on_its_batch(position, before):
    assert np.array_equal(draws(3, 2, position, before + 4)[before:], draws(3, 2, position + before, 4))
