import os
from unittest import mock

import pytest

from ltc_scale.config.automatic import resolve
from ltc_scale.config.loading import load_config
from ltc_scale.data.task import open_task
from ltc_scale.distributed.ranks import join_ranks
from ltc_scale.training.assembly import assemble


@pytest.fixture
def ranks(tmp_path):
    """This process as the only rank, on a GPU if there is one. Later tests must not inherit its variables."""
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path)):
        yield join_ranks(timeout=300)


@pytest.fixture
def make_job(ranks, tiny):
    def make(*overrides):
        config = resolve(load_config(None, [*tiny, *overrides]), ranks.on_gpu)
        return assemble(config, open_task(config.data.shards, config.data.target, None), ranks)

    return make
