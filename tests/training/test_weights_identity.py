import pytest

from ltc_scale.config.loading import load_config
from ltc_scale.data.task import open_task
from ltc_scale.errors import UserError
from ltc_scale.runs.cards import RunCard
from ltc_scale.runs.folder import RunFolder


def test_a_weights_file_may_move_or_go_but_not_change(shards, tmp_path):
    def start(weights):
        config = load_config(None, [f"model.pretrained={weights}"])
        RunFolder(tmp_path / "run").record(RunCard.of(config, config, open_task(shards, "red", None)))

    for name, content in [("first", "a"), ("moved", "a"), ("other", "b")]:
        (tmp_path / name).write_text(content)
    start(tmp_path / "first")
    (tmp_path / "run/checkpoints").mkdir()
    start(tmp_path / "moved")
    start(tmp_path / "gone")
    for weights, difference in [(tmp_path / "other", "weights file's checksum"), ("true", "model.pretrained")]:
        with pytest.raises(UserError, match=difference):
            start(weights)
